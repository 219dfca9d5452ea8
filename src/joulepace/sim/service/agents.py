"""Stands in for the agents: it shows the plant's nodes to the arbiter, and applies its orders."""

from collections.abc import Mapping, Sequence

from joulepace.controller.node import Node
from joulepace.sim.service._engine import CORES
from joulepace.sim.service.node import SimNode
from joulepace.sim.service.plant import NodeSetting, Plant, Usage
from joulepace.wire.agent_messages import ClusterInfo, Hello, Orders, Report
from joulepace.wire.pool_messages import CHUNK_PROTOCOL


class SimAgents:
    """These are the controller's `Node`s for a plant. Each has a meter that works when off."""

    def __init__(self, plant: Plant, cgroups: Sequence[str], offers_workers: bool) -> None:
        """Take the plant, and the cgroup of each of its services."""
        self.nodes = {node.name: Node(node.name) for node in plant.nodes}
        self._plant = plant
        self._cgroups = cgroups
        self._hellos = {node.name: _hello(node, offers_workers) for node in plant.nodes}
        self._core_s: dict[tuple[int, int], float] = {}
        self.follow_power()

    def follow_power(self) -> None:
        """Put the nodes that have booted online, and take those that shut down offline."""
        plant = self._plant
        for board in plant.nodes:
            node = self.nodes[board.name]
            if not plant.is_up(board):
                node.leave()
                node.record_meter(board.down_w(plant.now_s), has_plug=False)
            elif node.route is None:
                node.join(board.name.encode(), self._hellos[board.name], plant.now_s)
                node.record_meter(None, has_plug=False)

    def report(self, usages: Sequence[Usage]) -> None:
        """Have each online node report what it has used."""
        for index, (board, usage) in enumerate(zip(self._plant.nodes, usages, strict=True)):
            node = self.nodes[board.name]
            cgroup_cores = self._cgroup_cores(index, usage.span_s)
            if node.route is None:
                continue
            report = Report(
                usage.boards_j / usage.span_s,
                energy_j=None,
                gap_s=0.0,
                rails=(),
                freqs_khz=(None,),
                utilisation=((usage.busy_core_s + usage.batch_core_s) / usage.span_s / CORES,),
                temperature_c=board.temperature_c,
                leased=False,
                problems=(),
                cgroup_cores=cgroup_cores,
                batch_cores=usage.batch_core_s / usage.span_s,
                workers_alive=CORES if board.has_batch else 0,
                limit=board.limiter.report() if board.limiter else None,
            )
            node.record_report(report, self._plant.now_s)

    def apply(self, orders: Mapping[str, Orders]) -> list[NodeSetting]:
        """Pass on the orders of the online nodes, and return every node's setting."""
        settings: list[NodeSetting] = []
        for board in self._plant.nodes:
            own = orders.get(board.name)
            board.set_batch(bool(own and own.loans), bool(own and own.batch == "paused"))
            if own is None:
                settings.append(None)
                continue
            self.nodes[board.name].record_orders(own, self._plant.now_s)
            if own.limit:
                board.set_limit(own.limit.max_w)
            settings.append(own.rule or (own.freqs_khz[0] if own.freqs_khz else None))
        return settings

    def _cgroup_cores(self, index: int, span_s: float) -> dict[str, float]:
        cores = {}
        for service, cgroup in enumerate(self._cgroups):
            core_s = self._plant.server(index, service)[2]
            cores[cgroup] = (core_s - self._core_s.get((index, service), 0.0)) / span_s
            self._core_s[index, service] = core_s
        return cores


def _hello(node: SimNode, offers_workers: bool) -> Hello:
    board = node.board
    return Hello(
        node.name,
        seat="simulated",
        run="simulated",
        board=board.name,
        basis="modelled",
        clusters=(ClusterInfo("cpu", tuple(range(CORES)), board.freqs_khz, board.actions_khz),),
        workers=CORES if offers_workers else 0,
        chunk_protocol=CHUNK_PROTOCOL,
        follows_rules=True,
        keeps_limits=True,
    )
