"""Describes which frequencies can be set on a pool's nodes. Nodes that are alike are set alike."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from joulepace.learning.transfer import interpolate, probe_points
from joulepace.wire.node_info import CoreKind, LentNode, WorkerSlot

# A longer list of frequencies is thinned out to this many.
MAX_FREQS = 20
# About this many of a domain's frequencies are probed, and the rest are interpolated.
PROBED_FREQS = 5

# A setting has one action for each domain. A `SettingArray` has a setting in each row.
Setting = tuple[int, ...]
SettingArray = NDArray[np.intp]
FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class FrequencyDomain:
    """A domain is one kind of core on all nodes of one type. Its cores get the same frequency.

    An action is an index into `freqs_khz`. If the domain may idle, there is one more action after
    those, under which its workers get no chunks and its cores have their lowest frequency.
    """

    # This names the domain in profiles, so it is the same in every run.
    key: str
    # This is 0 for the fastest kind of core in its node type, 1 for the next, and so on.
    kind_index: int
    cores: int
    freqs_khz: tuple[int, ...]
    worker_labels: frozenset[Hashable]
    may_idle: bool

    @property
    def top_action(self) -> int:
        """Return the action that sets the highest frequency."""
        return len(self.freqs_khz) - 1

    @property
    def idle_action(self) -> int:
        """Return the action that leaves the workers idle, where that is allowed."""
        return len(self.freqs_khz)

    @property
    def action_count(self) -> int:
        return len(self.freqs_khz) + (1 if self.may_idle else 0)

    @cached_property
    def probe_actions(self) -> list[int]:
        """Return the actions whose frequencies may be tried just to learn about them."""
        count = len(self.freqs_khz)
        skipped = max(0, round((count - 1) / (PROBED_FREQS - 1)) - 1)
        return sorted(probe_points(count, 3, skipped))

    def freq_khz(self, action: int) -> int:
        return self.freqs_khz[0 if action > self.top_action else action]

    def interpolation_weights(self) -> FloatArray:
        """Return, by action and by probe, the probe's weight in a linear interpolation (ISLT)."""
        rows = []
        for probe in self.probe_actions:
            values = [(action, 1.0 if action == probe else 0.0) for action in self.probe_actions]
            weights = interpolate(values, self.freqs_khz)
            if self.may_idle:
                weights.append(weights[0])
            rows.append(weights)
        return np.array(rows).T


@dataclass(frozen=True)
class NodeType:
    """A node type is a set of nodes that are alike, so that one power model serves them all."""

    # This names the type in profiles, so it is the same in every run.
    key: str
    nodes: tuple[str, ...]
    domain_indices: range
    # Each node draws this much beyond what its sensors show.
    unmetered_w: float
    is_steered: bool
    is_metered: bool


@dataclass(frozen=True)
class SettingSpace:
    """Holds a pool's node types and frequency domains, and says what each setting means for them.

    Setting like nodes alike keeps the space small, however many nodes the pool has.
    """

    node_types: tuple[NodeType, ...]
    domains: tuple[FrequencyDomain, ...]

    @classmethod
    def of(cls, nodes: Iterable[LentNode], slots: Mapping[Hashable, WorkerSlot]) -> "SettingSpace":
        """Sort nodes into types. `slots` gives the node and slot of the worker with each label."""
        nodes_by_type: defaultdict[str, list[LentNode]] = defaultdict(list)
        for node in sorted(nodes, key=lambda node: node.name):
            nodes_by_type[_type_key(node)].append(node)
        node_types: list[NodeType] = []
        domains: list[FrequencyDomain] = []
        for key, members in sorted(nodes_by_type.items()):
            first_index = len(domains)
            domains += _domains_of_type(key, members, slots)
            node_types.append(
                NodeType(
                    key=key,
                    nodes=tuple(node.name for node in members),
                    domain_indices=range(first_index, len(domains)),
                    unmetered_w=members[0].hardware.unmetered_w,
                    is_steered=not members[0].refusal,
                    is_metered=bool(members[0].basis),
                )
            )
        return cls(tuple(node_types), tuple(domains))

    @property
    def top_setting(self) -> Setting:
        """Return the setting in which every domain works at its highest frequency."""
        return tuple(domain.top_action for domain in self.domains)

    @cached_property
    def domain_index_of(self) -> dict[Hashable, int]:
        """Return the index of each worker's domain, by the worker's label."""
        return {
            label: index
            for index, domain in enumerate(self.domains)
            for label in domain.worker_labels
        }

    def freqs_khz(self, setting: Setting) -> dict[str, tuple[int, ...]]:
        """Return the frequency of each kind of core under a setting, by steered node."""
        return {
            node: tuple(
                self.domains[index].freq_khz(setting[index]) for index in node_type.domain_indices
            )
            for node_type in self.node_types
            if node_type.is_steered
            for node in node_type.nodes
        }

    def idle_workers(self, setting: Setting) -> frozenset[Hashable]:
        """Return the labels of the workers that get no chunks under a setting."""
        return frozenset(
            label
            for domain, action in zip(self.domains, setting, strict=True)
            if action == domain.idle_action
            for label in domain.worker_labels
        )

    def relative_freqs(self, settings: SettingArray) -> FloatArray:
        """Return, by setting and by domain, the frequency as a share of the domain's highest."""
        return self._relative_freq_by_action[np.arange(len(self.domains)), settings]

    def active_workers(self, settings: SettingArray) -> FloatArray:
        """Return, by setting and by domain, the number of workers that get chunks."""
        return self._active_workers_by_action[np.arange(len(self.domains)), settings]

    @cached_property
    def _relative_freq_by_action(self) -> FloatArray:
        table = np.zeros((len(self.domains), MAX_FREQS + 1))
        for index, domain in enumerate(self.domains):
            top_khz = domain.freqs_khz[-1]
            table[index] = [domain.freq_khz(action) / top_khz for action in range(MAX_FREQS + 1)]
        return table

    @cached_property
    def _active_workers_by_action(self) -> FloatArray:
        table = np.zeros((len(self.domains), MAX_FREQS + 1))
        for index, domain in enumerate(self.domains):
            table[index, : domain.idle_action] = len(domain.worker_labels)
        return table


def _type_key(node: LentNode) -> str:
    # Saved profiles contain this hash, so a change to the traits or their repr would orphan them.
    traits = node.board, node.basis, node.hardware.kinds, node.refusal is None
    return hashlib.blake2s(repr(traits).encode(), digest_size=4).hexdigest()


def _domains_of_type(
    type_key: str, nodes: list[LentNode], slots: Mapping[Hashable, WorkerSlot]
) -> list[FrequencyDomain]:
    worker_kinds_by_node = {node.name: node.hardware.worker_kinds for node in nodes}
    labels_by_kind: defaultdict[int, set[Hashable]] = defaultdict(set)
    for label, (node_name, slot) in slots.items():
        if (kinds := worker_kinds_by_node.get(node_name)) is not None:
            labels_by_kind[kinds[slot] if slot < len(kinds) else 0].add(label)
    is_steered = not nodes[0].refusal
    fastest_used_kind = min(labels_by_kind, default=0)
    # Without cpufreq, nothing is known of a node's cores.
    unknown_kind = CoreKind("cpu", (0,), max(1, len(labels_by_kind[0]) // len(nodes)), (1,))
    return [
        FrequencyDomain(
            key=f"{type_key}.{index}",
            kind_index=index,
            cores=kind.cores * len(nodes),
            freqs_khz=_thin_out(kind.freqs_khz) if is_steered else (max(kind.freqs_khz),),
            worker_labels=frozenset(labels_by_kind[index]),
            may_idle=is_steered and index > fastest_used_kind and bool(labels_by_kind[index]),
        )
        for index, kind in enumerate(nodes[0].hardware.kinds or [unknown_kind])
    ]


def _thin_out(freqs_khz: Iterable[int]) -> tuple[int, ...]:
    """Return at most `MAX_FREQS` of the frequencies in order, with the lowest and the highest."""
    ordered = sorted(set(freqs_khz))
    positions = np.linspace(0, len(ordered) - 1, min(len(ordered), MAX_FREQS))
    return tuple(ordered[round(position)] for position in positions)
