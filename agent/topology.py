"""Describes a board's clusters and kinds of core, and chooses which clusters are steered."""

import os
from collections.abc import Sequence

from joulepace.hal.board import Board, Cluster, round_up
from joulepace.hal.spec import BoardSpec
from joulepace.wire.agent_messages import ClusterInfo
from joulepace.wire.node_info import MAX_KINDS, CoreKind, Hardware
from joulepace.worker.affinity import Affinity, assign_affinities

# A policy gets as many frequencies as in the ISIT-TQL paper. More would lengthen its probing.
DEFAULT_ACTION_COUNT = 8
# The favoured cores of an x86 processor top out a little above its other big cores.
NEAR_TOP_RATIO = 0.9
# These sensors see the processor, and not the rest of the board.
PROCESSOR_SENSORS = ("rapl", "pmic")


def describe_clusters(board: Board, spec: BoardSpec) -> tuple[ClusterInfo, ...]:
    """Describe each cluster for the controller, with the frequencies that a policy picks from.

    Without a board file, every cluster whose top is near the board's top is steered.
    """
    board_top_khz = max((cluster.freqs_khz[-1] for cluster in board.clusters), default=0)
    return tuple(_describe(cluster, spec, board_top_khz) for cluster in board.clusters)


def describe_hardware(
    board: Board, spec: BoardSpec, workers: int, is_real: bool
) -> tuple[Hardware, list[Affinity]]:
    """Describe the kinds of core for a pool, and choose the CPUs of each worker.

    `is_real` says whether the board's CPU numbers are those of this machine.
    """
    kinds = _group_into_kinds(board, spec)
    cpus = [
        [cpu for index in kind.clusters for cpu in board.clusters[index].cpus] for kind in kinds
    ]
    affinities = assign_affinities(workers, cpus, os.sched_getaffinity(0), is_real)
    cluster_names = {cluster.name for cluster in spec.cluster}
    sensors_miss_base = board.basis == "measured" and any(
        rail.counted and (rail.name in cluster_names or rail.sensor in PROCESSOR_SENSORS)
        for rail in board.rails
    )
    unmetered_w = spec.base_w if sensors_miss_base else 0.0
    worker_kinds = tuple(affinity.kind for affinity in affinities if affinity.kind is not None)
    return Hardware(kinds, worker_kinds, unmetered_w), affinities


def top_speed(cluster: Cluster, spec: BoardSpec) -> float:
    """Return a cluster's top speed, in a unit that only compares the clusters of one board."""
    known = spec.cluster_of(cluster.cpus)
    return cluster.freqs_khz[-1] * (known.capacity if known else 1024)


def _group_into_kinds(board: Board, spec: BoardSpec) -> tuple[CoreKind, ...]:
    """Group the clusters that are alike, fastest first. The last kind takes any excess."""
    clusters = board.clusters
    groups: list[list[int]] = []
    for index in sorted(range(len(clusters)), key=lambda index: -top_speed(clusters[index], spec)):
        if groups and (
            len(groups) == MAX_KINDS or _are_alike(clusters[groups[-1][0]], clusters[index], spec)
        ):
            groups[-1].append(index)
        else:
            groups.append([index])
    return tuple(
        CoreKind(
            _name(clusters[group[0]], spec),
            tuple(group),
            sum(len(clusters[index].cpus) for index in group),
            clusters[group[0]].freqs_khz,
        )
        for group in groups
    )


def _are_alike(faster: Cluster, slower: Cluster, spec: BoardSpec) -> bool:
    return (
        spec.cluster_of(faster.cpus) is spec.cluster_of(slower.cpus)
        and len(faster.cpus) == len(slower.cpus)
        and slower.freqs_khz[-1] >= NEAR_TOP_RATIO * faster.freqs_khz[-1]
    )


def _name(cluster: Cluster, spec: BoardSpec) -> str:
    known = spec.cluster_of(cluster.cpus)
    return known.name if known else f"cpu{cluster.cpus[0]}"


def _describe(cluster: Cluster, spec: BoardSpec, board_top_khz: int) -> ClusterInfo:
    known = spec.cluster_of(cluster.cpus)
    is_near_top = cluster.freqs_khz[-1] >= NEAR_TOP_RATIO * board_top_khz
    is_steered = known.steered if known else is_near_top
    actions_khz = None
    if known and known.actions_mhz:
        offered = {round_up(cluster.freqs_khz, mhz * 1000) for mhz in known.actions_mhz}
        actions_khz = tuple(sorted(offered))
    elif is_steered:
        actions_khz = _evenly_spaced(cluster.freqs_khz)
    return ClusterInfo(_name(cluster, spec), cluster.cpus, cluster.freqs_khz, actions_khz)


def _evenly_spaced(freqs_khz: Sequence[int]) -> tuple[int, ...]:
    step = (len(freqs_khz) - 1) / (DEFAULT_ACTION_COUNT - 1)
    return tuple(sorted({freqs_khz[round(index * step)] for index in range(DEFAULT_ACTION_COUNT)}))
