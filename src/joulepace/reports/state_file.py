"""Reads a controller's state file, also while it runs. SQLite does the sums, so memory is small."""

import itertools
import json
import math
import sqlite3
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.schema import check, parse
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.store.connections import read_state
from joulepace.learning.profiles import LoopProfile
from joulepace.sim.series import MAX_POINTS, Figure
from joulepace.wire.node_info import Basis

# In place of the policy, for intervals in which the nodes ran under their own governor.
WATCHED = "watch-only"
# The first of these that has run is what savings are held against.
BASELINES = ("performance", WATCHED)
# Power is compared between so many equal ranges of the request rate.
RATE_BINS = 20
DAY_S = 86_400

_POLICY = f"CASE WHEN asked_khz IS NULL THEN '{WATCHED}' ELSE policy END"
# `governor.reward` with the default parameters. A call into Python for each row is too slow.
_REWARD = f"""CASE WHEN latency_ms > target_ms
    THEN {LearningSettings.beta0} * (target_ms - latency_ms) / target_ms
    ELSE {LearningSettings.beta1}
        / max(target_ms - latency_ms, {LearningSettings.slack_floor} * target_ms) END"""
_STRETCHES = f"""
SELECT {_POLICY} AS policy, basis, max(id) AS last_id, count(*) AS intervals,
    min(ended_unix_s) AS first_unix_s, max(ended_unix_s) AS last_unix_s,
    total(duration_s) AS seconds, total(power_w * duration_s) AS energy_j,
    total(requests) AS requests, max(requests / duration_s) AS peak_rate,
    count(latency_ms) AS judged, total(latency_ms <= target_ms) AS met, total({_REWARD}) AS reward,
    avg(latency_ms) AS latency_ms, avg(target_ms) AS target_ms, avg(ran_khz) AS freq_khz,
    max(CASE WHEN latency_ms > target_ms THEN latency_ms END) AS missed_ms
FROM (SELECT * FROM intervals WHERE service = ? AND id > ? ORDER BY id LIMIT ?) GROUP BY 1, 2
"""
_BY_RATE = f"""
SELECT {_POLICY}, basis, CAST(requests / duration_s * ? AS INTEGER),
    total(duration_s), total(power_w * duration_s)
FROM intervals WHERE service = ? AND id > ? AND id <= ? AND power_w IS NOT NULL GROUP BY 1, 2, 3
"""


@dataclass(frozen=True)
class Stretch:
    """Of some intervals in a row, those that had one policy and one basis."""

    policy: str
    # None: the power is unknown.
    basis: Basis | None
    last_id: int
    intervals: int
    first_unix_s: Figure
    last_unix_s: Figure
    seconds: Figure
    energy_j: Figure
    requests: Figure
    peak_rate: Figure | None
    # Those with a latency, and of them those that met the target.
    judged: int
    met: int
    reward: Figure
    latency_ms: Figure | None
    target_ms: Figure
    freq_khz: Figure | None
    missed_ms: Figure | None


@dataclass
class Match:
    """The part of a policy's time that had a request rate which the baseline has seen too."""

    seconds: float = 0.0
    energy_j: float = 0.0
    # What the baseline's mean power at each rate comes to in that time.
    baseline_j: float = 0.0


@dataclass(frozen=True)
class Service:
    name: str
    # In the order in which they were stored, which a wall clock that jumps cannot upset.
    points: list[list[Stretch]]
    baseline: str | None
    matches: dict[str, Match]


@dataclass(frozen=True)
class NodeTotal:
    node: str
    basis: Basis
    energy_j: Figure


@dataclass(frozen=True)
class State:
    services: list[Service]
    nodes: list[NodeTotal]
    lessons: dict[str, tuple[LoopProfile, ...]]


def summarise_state(path: Path) -> State:
    with read_state(path) as database:
        database.row_factory = sqlite3.Row
        # One snapshot, whatever the controller adds or prunes meanwhile.
        database.execute("BEGIN")
        try:
            sql = "SELECT node, basis, total(energy_j) AS energy_j FROM energy GROUP BY 1, 2"
            nodes = [parse(NodeTotal, dict(row)) for row in database.execute(sql)]
            sql = "SELECT owner, memory FROM models WHERE setting = 'loop' ORDER BY owner"
            lessons = {
                str(loop): check("models", tuple[LoopProfile, ...], json.loads(memory))
                for loop, memory in database.execute(sql)
            }
            sql = "SELECT service, count(*) FROM intervals GROUP BY service"
            services = [_service(database, *row) for row in database.execute(sql).fetchall()]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: damaged ({error}); give a backup") from None
    if not (services or nodes or lessons):
        raise InputError(f"{path}: holds nothing yet; let the controller run for an interval")
    return State(services, [each for each in nodes if each.energy_j], lessons)


def _service(database: sqlite3.Connection, name: str, count: int) -> Service:
    points, edges, size = [], [-(1 << 63)], _point_size(database, name, count)
    while rows := database.execute(_STRETCHES, (name, edges[-1], size)).fetchall():
        point = [parse(Stretch, dict(row)) for row in rows]
        points.append(sorted(point, key=lambda each: each.last_id))
        edges.append(points[-1][-1].last_id)
    metered = [each for point in points for each in point if each.basis]
    policies = {each.policy for each in metered}
    baseline = next((each for each in BASELINES if each in policies), None)
    if not baseline or len(policies) == 1:
        return Service(str(name), points, baseline, {})
    # Not the highest rate, which may be that of one very short interval.
    rates = sorted(each.peak_rate or 0.0 for each in metered)
    scale = RATE_BINS / (rates[len(rates) * 9 // 10] or rates[-1] or 1.0)
    bins: defaultdict[tuple[str, str, int], Match] = defaultdict(Match)
    for ids in itertools.pairwise(edges):
        for policy, basis, at, seconds, energy_j in database.execute(_BY_RATE, (scale, name, *ids)):
            bins[policy, basis, at].seconds += seconds
            bins[policy, basis, at].energy_j += energy_j
    return Service(str(name), points, baseline, _matches(bins, baseline))


def _point_size(database: sqlite3.Connection, name: str, count: int) -> int:
    """In intervals. Long ones are whole days, or the daily cycle would show as a false wave."""
    size = math.ceil(count / MAX_POINTS)
    sql = "SELECT duration_s FROM intervals WHERE service = ? ORDER BY id DESC LIMIT 101"
    interval_s = statistics.median(each for (each,) in database.execute(sql, (name,)))
    if not (0.001 < interval_s < DAY_S and size * interval_s > DAY_S / 4):
        return size
    a_day: int = round(DAY_S / round(interval_s, 1 if interval_s > 1 else 3))
    return math.ceil(size / a_day) * a_day


def _matches(bins: dict[tuple[str, str, int], Match], baseline: str) -> dict[str, Match]:
    """Measured joules are never held against modelled ones."""
    matches: defaultdict[str, Match] = defaultdict(Match)
    for (policy, basis, at), own in bins.items():
        other = bins.get((baseline, basis, at))
        if policy != baseline and other and other.seconds > 0 and other.energy_j > 0:
            matches[policy].seconds += own.seconds
            matches[policy].energy_j += own.energy_j
            matches[policy].baseline_j += own.seconds * other.energy_j / other.seconds
    return dict(matches)
