"""Lets a dispatcher treat the workers behind each relay as one, for scheduling in two levels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from joulepace.pool.backends.workers import Participants
from joulepace.worker.node.batches import RELAY_LANE, pack_lanes
from joulepace.worker.protocol.messages import ShareOut


@dataclass
class _Node:
    route: bytes
    member_lanes: bytes
    # This is the lane of the last call in which it has had a chunk, unless that was broken off.
    lane: int | None = None


class NodeGroups:
    """Gives each node an id, and a lane for each call. It does no I/O."""

    def __init__(self, members: dict[int, list[int]], new_ids: Iterator[int]) -> None:
        """Keep `members` up to date, with the ids of each node's workers under that of the node."""
        self._members = members
        self._new_ids = new_ids
        self._nodes: dict[int, _Node] = {}
        self._ids_by_route: dict[bytes, int] = {}
        # Each call has a new lane, so that a late answer is not taken for one of the next call.
        self._lane = RELAY_LANE
        self._sharing = 0.0, 1, 1

    def regroup(
        self, lanes_by_route: Mapping[bytes, Mapping[int, int]], names: Sequence[str]
    ) -> Participants:
        """Make a node of each route, given its workers' lanes by their ids, and return all."""
        for table in (self._members, self._nodes, self._ids_by_route):
            table.clear()
        ids: list[int] = []
        for route, lanes in lanes_by_route.items():
            if RELAY_LANE in lanes.values():
                ids += lanes
                continue
            ids.append(node_id := next(self._new_ids))
            self._members[node_id] = list(lanes)
            self._nodes[node_id] = _Node(route, pack_lanes(lanes.values()))
            self._ids_by_route[route] = node_id
        return Participants(ids, list(names))

    def begin_call(self, iteration_s: float, min_size: int, max_size: int) -> None:
        self._lane -= 1
        self._sharing = iteration_s, min_size, max_size

    def address(self, node_id: int) -> tuple[bytes, int, ShareOut | None]:
        """Return a node's route and lane, and what to send it first if it is new to this call."""
        node = self._nodes[node_id]
        opening = None if node.lane == self._lane else ShareOut(node.member_lanes, *self._sharing)
        node.lane = self._lane
        return node.route, self._lane, opening

    def abandon(self, node_id: int) -> None:
        """Take no more answers from a node in this call."""
        self._nodes[node_id].lane = None

    def find(self, route: bytes, lane: int) -> int | None:
        """Return the id of the node that has sent an answer, unless the answer is late."""
        node_id = self._ids_by_route.get(route)
        is_current = node_id is not None and self._nodes[node_id].lane == lane == self._lane
        return node_id if is_current else None
