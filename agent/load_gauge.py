"""Reads a board's power, load and speed for its power limiter, apart from the reports."""

from joulepace.agent.sampling import read_totals
from joulepace.agent.telemetry import Telemetry, mean_w
from joulepace.hal.board import Board, utilisation
from joulepace.wire.power_limiter import NodeState


class LoadGauge:
    """Gives the `NodeState` of each step. Its power is the sum that a `Report` has."""

    def __init__(self, board: Board, telemetry: Telemetry) -> None:
        self.refresh_s = max((rail.refresh_s for rail in board.rails if rail.counted), default=0.0)
        self.lowest_speed = max(
            (cluster.freqs_khz[0] / cluster.freqs_khz[-1] for cluster in board.clusters),
            default=1.0,
        )
        self._board = board
        self._sampler = telemetry.sampler
        self.restart()

    def restart(self) -> None:
        """Begin anew, so that the next `take` has the sensors' latest values."""
        self._totals = read_totals(self._sampler)
        self._cpu_times = self._board.cpu_times()

    def take(self, span_s: float, has_batch: bool) -> NodeState:
        """Return what the board has done since the last call, which was `span_s` ago."""
        board, old_totals, old_times = self._board, self._totals, self._cpu_times
        self.restart()
        rails = zip(board.rails, old_totals, self._totals, strict=True)
        powers_w = [mean_w(old, new) for rail, old, new in rails if rail.counted]
        power_w = sum(filter(None, powers_w)) if powers_w and None not in powers_w else None
        shares = map(utilisation, old_times, self._cpu_times)
        cores = busy_cores = speed_by_cores = speed_by_work = 0.0
        for cluster, share in zip(board.clusters, shares, strict=False):
            top_khz = cluster.freqs_khz[-1]
            speed = min((cluster.current_khz() or top_khz) / top_khz, 1.0)
            own_busy_cores = len(cluster.cpus) * min(share or 0.0, 1.0)
            cores += len(cluster.cpus)
            busy_cores += own_busy_cores
            speed_by_cores += speed * len(cluster.cpus)
            speed_by_work += speed * own_busy_cores
        if busy_cores:
            return NodeState(
                power_w, busy_cores / cores, speed_by_work / busy_cores, has_batch, span_s
            )
        return NodeState(power_w, 0.0, speed_by_cores / cores if cores else 1.0, has_batch, span_s)
