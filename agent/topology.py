"""Tells the controller what a board's clusters are, and which of them to steer."""

import os
from collections.abc import Sequence

from joulepace.hal.board import Board, Cluster, round_up
from joulepace.hal.spec import BoardSpec
from joulepace.wire.agent_messages import ClusterInfo
from joulepace.wire.node_info import MAX_KINDS, CoreKind, Hardware
from joulepace.worker.affinity import Affinity, assign_affinities

# As many as the ISIT-TQL paper uses. Each further one lengthens the probing of every state.
DEFAULT_ACTIONS = 8
# The favoured cores of an x86 processor top out a little above its other big cores.
NEAR_TOP = 0.9
# These see the processor, and not the rest of the board.
INNER_SENSORS = ("rapl", "pmic")


def describe_clusters(board: Board, spec: BoardSpec) -> tuple[ClusterInfo, ...]:
    """Without a board file, every cluster whose top is near the board's top is steered."""
    board_top_khz = max((cluster.freqs_khz[-1] for cluster in board.clusters), default=0)
    return tuple(_describe(cluster, spec, board_top_khz) for cluster in board.clusters)


def describe_hardware(
    board: Board, spec: BoardSpec, workers: int, is_real: bool
) -> tuple[Hardware, list[Affinity]]:
    kinds = _kinds(board, spec)
    cpus = [[cpu for at in each.clusters for cpu in board.clusters[at].cpus] for each in kinds]
    homes = assign_affinities(workers, cpus, os.sched_getaffinity(0), is_real)
    names = {each.name for each in spec.cluster}
    lacks_base = board.basis == "measured" and any(
        each.counted and (each.name in names or each.sensor in INNER_SENSORS)
        for each in board.rails
    )
    worker_kinds = tuple(each.kind for each in homes if each.kind is not None)
    return Hardware(kinds, worker_kinds, spec.base_w * lacks_base), homes


def top_speed(cluster: Cluster, spec: BoardSpec) -> float:
    """In no unit: it is for comparing the clusters of one board."""
    known = spec.cluster_of(cluster.cpus)
    return cluster.freqs_khz[-1] * (known.capacity if known else 1024)


def _kinds(board: Board, spec: BoardSpec) -> tuple[CoreKind, ...]:
    clusters = board.clusters
    groups: list[list[int]] = []
    for at in sorted(range(len(clusters)), key=lambda at: -top_speed(clusters[at], spec)):
        if groups and (
            len(groups) == MAX_KINDS or _are_alike(clusters[groups[-1][0]], clusters[at], spec)
        ):
            groups[-1].append(at)
        else:
            groups.append([at])
    return tuple(
        CoreKind(
            _name(clusters[group[0]], spec),
            tuple(group),
            sum(len(clusters[at].cpus) for at in group),
            clusters[group[0]].freqs_khz,
        )
        for group in groups
    )


def _are_alike(faster: Cluster, slower: Cluster, spec: BoardSpec) -> bool:
    return (
        spec.cluster_of(faster.cpus) is spec.cluster_of(slower.cpus)
        and len(faster.cpus) == len(slower.cpus)
        and slower.freqs_khz[-1] >= NEAR_TOP * faster.freqs_khz[-1]
    )


def _name(cluster: Cluster, spec: BoardSpec) -> str:
    known = spec.cluster_of(cluster.cpus)
    return known.name if known else f"cpu{cluster.cpus[0]}"


def _describe(cluster: Cluster, spec: BoardSpec, board_top_khz: int) -> ClusterInfo:
    known = spec.cluster_of(cluster.cpus)
    actions_khz = None
    if known and known.actions_mhz:
        offered = {round_up(cluster.freqs_khz, mhz * 1000) for mhz in known.actions_mhz}
        actions_khz = tuple(sorted(offered))
    elif known.steered if known else cluster.freqs_khz[-1] >= NEAR_TOP * board_top_khz:
        actions_khz = _spread(cluster.freqs_khz)
    return ClusterInfo(_name(cluster, spec), cluster.cpus, cluster.freqs_khz, actions_khz)


def _spread(freqs_khz: Sequence[int]) -> tuple[int, ...]:
    step = (len(freqs_khz) - 1) / (DEFAULT_ACTIONS - 1)
    return tuple(sorted({freqs_khz[round(index * step)] for index in range(DEFAULT_ACTIONS)}))
