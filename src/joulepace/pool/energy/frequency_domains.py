"""What can be set on a pool's nodes. Nodes that are alike are set alike."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from joulepace.learning.transfer import interpolate, probe_points
from joulepace.wire.node_info import CoreKind, LentNode, WorkerSlot

# Of a longer list, this many frequencies are used.
MOST_FREQS = 20
# About this many of them are probed.
PROBES = 5

# An action for each group. Several settings are the rows of an array.
Setting = tuple[int, ...]
Settings = NDArray[np.intp]
Table = NDArray[np.float64]


@dataclass(frozen=True)
class Group:
    """One kind of core, on all nodes of a make.

    An action is a place in `freqs_khz`. The one beyond the last rests the group: its workers get no
    work, and it idles at its lowest frequency.
    """

    # The same in every run.
    key: str
    # 0 for the fastest kind of its make.
    rank: int
    cores: int
    freqs_khz: tuple[int, ...]
    workers: frozenset[Hashable]
    may_rest: bool

    @property
    def top(self) -> int:
        return len(self.freqs_khz) - 1

    @property
    def actions(self) -> int:
        return len(self.freqs_khz) + self.may_rest

    @cached_property
    def probes(self) -> list[int]:
        count = len(self.freqs_khz)
        return sorted(probe_points(count, 3, max(0, round((count - 1) / (PROBES - 1)) - 1)))

    def khz(self, action: int) -> int:
        return self.freqs_khz[0 if action > self.top else action]

    def hats(self) -> Table:
        """For each action, the weight of each probe in a value that is interpolated (ISLT)."""
        rows = [
            interpolate([(each, float(each == probe)) for each in self.probes], self.freqs_khz)
            for probe in self.probes
        ]
        return np.array([row + row[:1] * self.may_rest for row in rows]).T


@dataclass(frozen=True)
class NodeType:
    """Nodes of one kind of board."""

    key: str
    nodes: tuple[str, ...]
    groups: range
    unmetered_w: float
    is_steered: bool
    is_metered: bool


@dataclass(frozen=True)
class FrequencyDomains:
    makes: tuple[NodeType, ...]
    groups: tuple[Group, ...]

    @classmethod
    def of(
        cls, nodes: Iterable[LentNode], places: Mapping[Hashable, WorkerSlot]
    ) -> "FrequencyDomains":
        alike: defaultdict[str, list[LentNode]] = defaultdict(list)
        for node in sorted(nodes, key=lambda node: node.name):
            traits = node.board, node.basis, node.hardware.kinds, node.refusal is None
            alike[hashlib.blake2s(repr(traits).encode(), digest_size=4).hexdigest()].append(node)
        makes: list[NodeType] = []
        groups: list[Group] = []
        for key, members in sorted(alike.items()):
            first, own = members[0], _groups(key, members, places)
            names = tuple(each.name for each in members)
            span = range(len(groups), len(groups) + len(own))
            traits_of_make = first.hardware.unmetered_w, not first.refusal, bool(first.basis)
            makes.append(NodeType(key, names, span, *traits_of_make))
            groups += own
        return cls(tuple(makes), tuple(groups))

    @property
    def top(self) -> Setting:
        return tuple(group.top for group in self.groups)

    @cached_property
    def group_of(self) -> dict[Hashable, int]:
        return {worker: at for at, group in enumerate(self.groups) for worker in group.workers}

    def freqs_khz(self, setting: Setting) -> dict[str, tuple[int, ...]]:
        return {
            node: tuple(self.groups[at].khz(setting[at]) for at in make.groups)
            for make in self.makes
            if make.is_steered
            for node in make.nodes
        }

    def resting(self, setting: Setting) -> frozenset[Hashable]:
        pairs = zip(self.groups, setting, strict=True)
        return frozenset().union(*(group.workers for group, action in pairs if action > group.top))

    def speeds(self, settings: Settings) -> Table:
        """Each group's frequency, over its top."""
        return self._tables[0][np.arange(len(self.groups)), settings]

    def working(self, settings: Settings) -> Table:
        """How many workers of each group get work."""
        return self._tables[1][np.arange(len(self.groups)), settings]

    @cached_property
    def _tables(self) -> tuple[Table, Table]:
        speeds, working = np.zeros((2, len(self.groups), MOST_FREQS + 1))
        for at, group in enumerate(self.groups):
            speeds[at] = [group.khz(each) / group.freqs_khz[-1] for each in range(MOST_FREQS + 1)]
            working[at, : group.top + 1] = len(group.workers)
        return speeds, working


def _groups(key: str, nodes: list[LentNode], places: Mapping[Hashable, WorkerSlot]) -> list[Group]:
    kinds_by_slot = {node.name: node.hardware.worker_kinds for node in nodes}
    workers: defaultdict[int, set[Hashable]] = defaultdict(set)
    for worker, (node, slot) in places.items():
        if (kinds := kinds_by_slot.get(node)) is not None:
            workers[kinds[slot] if slot < len(kinds) else 0].add(worker)
    is_steered, fastest = not nodes[0].refusal, min(workers, default=0)
    # Without cpufreq, nothing is known of a node's cores.
    unknown = CoreKind("cpu", (0,), max(1, len(workers[0]) // len(nodes)), (1,))
    return [
        Group(
            key=f"{key}.{rank}",
            rank=rank,
            cores=kind.cores * len(nodes),
            freqs_khz=_thinned(kind.freqs_khz) if is_steered else (max(kind.freqs_khz),),
            workers=frozenset(workers[rank]),
            may_rest=is_steered and rank > fastest and bool(workers[rank]),
        )
        for rank, kind in enumerate(nodes[0].hardware.kinds or [unknown])
    ]


def _thinned(freqs_khz: Iterable[int]) -> tuple[int, ...]:
    listed = sorted(set(freqs_khz))
    places = np.linspace(0, len(listed) - 1, min(len(listed), MOST_FREQS))
    return tuple(listed[round(at)] for at in places)
