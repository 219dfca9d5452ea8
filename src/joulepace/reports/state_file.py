"""Summarises a controller's state file for a report, also while the controller runs."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.schema import check, parse
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.policies.reward import reward
from joulepace.controller.store import report_queries
from joulepace.controller.store.report_queries import WATCH_ONLY, ReportQueries
from joulepace.learning.profiles import LoopProfile
from joulepace.sim.series import MAX_POINTS, Figure
from joulepace.wire.node_info import Basis

# Savings are measured against the first of these that has run.
BASELINES = ("performance", WATCH_ONLY)
# Power is compared within this many equal ranges of the request rate.
RATE_BINS = 20
# The usual length of an interval is the median of this many.
SAMPLED_DURATIONS = 101
DAY_S = 86_400


@dataclass(frozen=True)
class Stretch:
    """A stretch totals those of some consecutive intervals that had one policy and one basis."""

    policy: str
    # This is None if the power is unknown.
    basis: Basis | None
    last_id: int
    intervals: int
    first_unix_s: Figure
    last_unix_s: Figure
    seconds: Figure
    energy_j: Figure
    requests: Figure
    peak_rate: Figure | None
    # These count the intervals that had a latency, and those of them that met the target.
    judged: int
    met: int
    reward: Figure
    latency_ms: Figure | None
    target_ms: Figure
    freq_khz: Figure | None
    missed_ms: Figure | None


@dataclass
class Match:
    """A match totals the part of a policy's time at request rates that the baseline saw too."""

    seconds: float = 0.0
    energy_j: float = 0.0
    # This is what the baseline's mean power at each rate comes to in that time.
    baseline_j: float = 0.0

    def add(self, seconds: float, energy_j: float, baseline_j: float = 0.0) -> None:
        """Add some time, with its energy."""
        self.seconds += seconds
        self.energy_j += energy_j
        self.baseline_j += baseline_j


@dataclass(frozen=True)
class Service:
    """This is one service's history, and each of its policies' comparison with the baseline."""

    name: str
    # The points are in the order of storing, which a wall clock that jumps cannot upset.
    points: list[list[Stretch]]
    baseline: str | None
    matches: dict[str, Match]


@dataclass(frozen=True)
class NodeTotal:
    """This is all the energy of one basis that a node has used."""

    node: str
    basis: Basis
    energy_j: Figure


@dataclass(frozen=True)
class State:
    """This is all that a report shows of one state file."""

    services: list[Service]
    nodes: list[NodeTotal]
    profiles: dict[str, tuple[LoopProfile, ...]]


def summarise_state(path: Path) -> State:
    """Read and check a state file. Raise `InputError` if it is damaged or holds nothing yet."""
    with report_queries.read_for_report(path) as queries:
        try:
            nodes = [parse(NodeTotal, row) for row in queries.energy_by_node()]
            profiles = {
                loop: check("models", tuple[LoopProfile, ...], stored)
                for loop, stored in queries.profiles_by_loop().items()
            }
            services = [
                _summarise_service(queries, name, count)
                for name, count in queries.interval_counts().items()
            ]
        except (ValueError, TypeError, RecursionError, ZeroDivisionError) as error:
            raise InputError(f"{path}: damaged ({error}); give a backup") from None
    if not (services or nodes or profiles):
        raise InputError(f"{path}: holds nothing yet; let the controller run for an interval")
    return State(services, [node for node in nodes if node.energy_j], profiles)


def _read_point(queries: ReportQueries, name: str, after_id: int, size: int) -> list[Stretch]:
    """Total the `size` intervals that follow `after_id`. Rewards have the default parameters."""
    rows = sorted(queries.totals(name, after_id, size), key=lambda row: row["last_id"])
    if not rows:
        return []
    learning = LearningSettings()
    rewards: defaultdict[tuple[str, str | None], float] = defaultdict(float)
    last_id = rows[-1]["last_id"]
    for policy, basis, latency_ms, target_ms in queries.latencies(name, after_id, last_id):
        rewards[policy, basis] += reward(latency_ms, target_ms, learning)
    return [parse(Stretch, {**row, "reward": rewards[row["policy"], row["basis"]]}) for row in rows]


def _summarise_service(queries: ReportQueries, name: str, count: int) -> Service:
    point_size = _intervals_per_point(queries, name, count)
    points = []
    # Each point holds the intervals after one of these ids, up to the next.
    edge_ids = [report_queries.BEFORE_FIRST_ID]
    while point := _read_point(queries, name, edge_ids[-1], point_size):
        points.append(point)
        edge_ids.append(point[-1].last_id)
    metered = [stretch for point in points for stretch in point if stretch.basis]
    policies = {stretch.policy for stretch in metered}
    baseline = next((policy for policy in BASELINES if policy in policies), None)
    if not baseline or len(policies) == 1:
        return Service(str(name), points, baseline, {})
    bins_per_rps = RATE_BINS / _high_rate_rps(metered)
    bins: defaultdict[tuple[str, str, int], Match] = defaultdict(Match)
    for after_id, last_id in itertools.pairwise(edge_ids):
        for part in queries.energy_by_rate(name, after_id, last_id, bins_per_rps):
            bins[part.policy, part.basis, part.number].add(part.seconds, part.energy_j)
    return Service(str(name), points, baseline, _match_with_baseline(bins, baseline))


def _high_rate_rps(stretches: Sequence[Stretch]) -> float:
    """Return the 90th percentile of the peak rates: the highest may be a very short interval's."""
    rates_rps = sorted(stretch.peak_rate or 0.0 for stretch in stretches)
    return rates_rps[len(rates_rps) * 9 // 10] or rates_rps[-1] or 1.0


def _intervals_per_point(queries: ReportQueries, name: str, count: int) -> int:
    """Return how many intervals one point of a plot stands for.

    A long point spans whole days, or the daily cycle would show as a false wave.
    """
    size = math.ceil(count / MAX_POINTS)
    interval_s = statistics.median(queries.latest_durations_s(name, SAMPLED_DURATIONS))
    if not (0.001 < interval_s < DAY_S and size * interval_s > DAY_S / 4):
        return size
    decimals = 1 if interval_s > 1 else 3
    intervals_per_day = round(DAY_S / round(interval_s, decimals))
    return math.ceil(size / intervals_per_day) * intervals_per_day


def _match_with_baseline(
    bins: Mapping[tuple[str, str, int], Match], baseline: str
) -> dict[str, Match]:
    """Compare each policy with the baseline bin by bin, and never measured with modelled joules."""
    matches: defaultdict[str, Match] = defaultdict(Match)
    for (policy, basis, number), own in bins.items():
        other = bins.get((baseline, basis, number))
        if policy != baseline and other and other.seconds > 0 and other.energy_j > 0:
            baseline_j = own.seconds * other.energy_j / other.seconds
            matches[policy].add(own.seconds, own.energy_j, baseline_j)
    return dict(matches)
