"""Turns a service's intervals into a saving against the boards' own governor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from joulepace.controller.savings import selection
from joulepace.controller.savings.regression import Comparison, Floats, Readings, compare, joined
from joulepace.controller.store.records import IntervalRecord

BASELINE = "the boards' own governor"
J_PER_KWH = 3.6e6
# With fewer blocks in an arm, the spread between them says too little.
MIN_BLOCKS = 5
# Without a trial, each arm is cut into stretches that stand in for blocks: at most so many, and of
# this many intervals if there are enough.
MAX_STRETCHES = 30
STRETCH_INTERVALS = 30
# At least this share of a trial's time must be at a load that both arms have nearly seen.
MIN_SHARED_LOAD = 0.75
LOAD_MARGIN = 1.25
# What a policy has learned outlasts any block, and in a trial it learns for only part of the time.
# In simulation that moved the saving by up to this share, by which a trial's interval is widened.
LEARNING_ALLOWANCE = 0.02

_HOW_TO_MEASURE = 'set mode = "trial" for the service, and send the controller SIGHUP'


@dataclass(frozen=True)
class Saving:
    """This is what one service has saved. docs/savings.md explains each field.

    A figure that is not known is None, and `notes` says why.
    """

    name: str
    baseline: str = BASELINE
    method: Literal["trial", "estimate"] | None = None
    policy: str | None = None
    target_ms: float | None = None
    basis: str | None = None
    saved_w: float | None = None
    ci95_w: float | None = None
    saved_kwh: float | None = None
    ci95_kwh: float | None = None
    duration_s: float = 0.0
    baseline_duration_s: float = 0.0
    blocks: int | None = None
    baseline_blocks: int | None = None
    power_w: float | None = None
    baseline_power_w: float | None = None
    energy_per_request_j: float | None = None
    baseline_energy_per_request_j: float | None = None
    latency_ms: float | None = None
    baseline_latency_ms: float | None = None
    qsr: float | None = None
    baseline_qsr: float | None = None
    notes: tuple[str, ...] = ()


def calculate_saving(name: str, intervals: Sequence[IntervalRecord]) -> Saving:
    """Return the saving of one service under its newest settings, from its intervals in order."""
    intervals = [each for each in intervals if each.duration_s > 0]
    if not intervals:
        return Saving(name, notes=(f"It has no interval yet. To measure, {_HOW_TO_MEASURE}.",))
    kept = selection.comparable(intervals)
    saving = Saving(name, basis=next((each.basis for each in kept if each.basis), None))
    if other := len(intervals) - len(kept):
        saving = _noted(
            saving,
            f"Left out: {other} of {len(intervals)} intervals, which had another policy, target, "
            "statistic, set of nodes or basis than the newest.",
        )
    if trial := [each for each in kept if each.block]:
        by_trial = _from_trial(saving, trial)
        # A trial that was given up early still leaves its baseline as watched time.
        if by_trial.saved_w is not None or kept[-1].block:
            return by_trial
    governed, watched = _by_arm(kept)
    if governed and watched:
        return _from_watched_time(saving, kept)
    saving = _with_latencies(_with_durations(saving, kept), governed, watched)
    lacking = f"no time under {BASELINE}" if governed else "only watched time"
    return _noted(
        saving, f"There is {lacking}, so nothing to compare. To measure, {_HOW_TO_MEASURE}."
    )


def _from_trial(saving: Saving, trial: Sequence[IntervalRecord]) -> Saving:
    settled = selection.after_carry_over(trial)
    saving = replace(_with_durations(saving, trial), method="trial")
    saving = _with_latencies(saving, *_by_arm(settled))
    saving, read = _without_missing(saving, settled)
    all_arms = policy, baseline = [_readings(arm) for arm in _by_arm(read)]
    if policy.block_count and baseline.block_count:
        policy = all_arms[0].where(~selection.find_wild(*all_arms))
        baseline = all_arms[1].where(~selection.find_wild(*reversed(all_arms)))
    saving = replace(saving, blocks=policy.block_count, baseline_blocks=baseline.block_count)
    if min(policy.block_count, baseline.block_count) < MIN_BLOCKS:
        return _noted(
            saving,
            f"It is too early to tell: each arm needs {MIN_BLOCKS} blocks with power readings. "
            f"The policy has {policy.block_count}, and the baseline {baseline.block_count}.",
        )
    if _shared_load(policy, baseline) < MIN_SHARED_LOAD:
        return _noted(saving, "It is too early to tell: the arms have not yet had like loads.")
    saving = _with_comparison(saving, _compare_blocks(policy, baseline))
    if wild := len(read) - len(policy.blocks) - len(baseline.blocks):
        saving = _noted(saving, _wild_note(wild, _compare_blocks(*all_arms)))
    return saving


def _from_watched_time(saving: Saving, intervals: Sequence[IntervalRecord]) -> Saving:
    saving = replace(_with_durations(saving, intervals), method="estimate")
    saving = _with_latencies(saving, *_by_arm(intervals))
    saving = _noted(
        saving,
        "This is an estimate against watched time at like load. Whatever else has changed since "
        f"shows as a saving or a loss, and is not in the interval. For proof, {_HOW_TO_MEASURE}.",
    )
    if len({each.setup for each in intervals}) > 1:
        saving = _noted(saving, "The oldest intervals do not record which nodes they had.")
    saving, read = _without_missing(saving, intervals)
    arms = _by_arm(read)
    too_early = (
        f"It is too early to tell: it needs {2 * MIN_BLOCKS} governed and {2 * MIN_BLOCKS} watched "
        "intervals with power readings, at like loads."
    )
    if not all(arms):
        return _noted(saving, too_early)
    governed, watched = map(_readings, arms)
    weights_s = selection.at_like_load(governed, watched)
    is_wild = selection.find_wild(governed, watched), selection.find_wild(watched, governed)
    sound_s = [np.where(wild, 0.0, each_s) for wild, each_s in zip(is_wild, weights_s, strict=True)]
    if min(np.count_nonzero(each_s) for each_s in sound_s) < 2 * MIN_BLOCKS:
        return _noted(saving, too_early)
    share = float(weights_s[0].sum() / governed.weights_s.sum())
    if share < 1:
        saving = replace(saving, duration_s=share * saving.duration_s)
        saving = _noted(
            saving, f"Left out: {1 - share:.1%} of governed time, at loads that were never watched."
        )
    saving = _with_latencies(saving, *arms, weights_s)
    saving = _with_comparison(saving, _compare_stretches(governed, watched, sound_s))
    if wild := int(sum(map(np.count_nonzero, is_wild))):
        saving = _noted(saving, _wild_note(wild, _compare_stretches(governed, watched, weights_s)))
    return saving


def _compare_blocks(policy: Readings, baseline: Readings) -> Comparison:
    """Compare a trial's arms at the load of both together."""
    comparison = compare(policy, baseline, joined(policy, baseline))
    allowance_w = LEARNING_ALLOWANCE * abs(comparison.saved_w)
    return comparison._replace(ci95_w=comparison.ci95_w + allowance_w)


def _compare_stretches(
    governed: Readings, watched: Readings, weights_s: Sequence[Floats]
) -> Comparison:
    """Compare at the governed load, with each arm cut into stretches of consecutive intervals."""
    arms = []
    for arm, arm_weights_s in zip((governed, watched), weights_s, strict=True):
        kept = arm._replace(weights_s=arm_weights_s).where(arm_weights_s > 0)
        count = len(kept.blocks)
        stretches = min(max(count // STRETCH_INTERVALS, MIN_BLOCKS), MAX_STRETCHES)
        arms.append(kept._replace(blocks=np.arange(count) * stretches // count))
    return compare(arms[0], arms[1], load=arms[0])


def _by_arm(
    intervals: Sequence[IntervalRecord],
) -> tuple[list[IntervalRecord], list[IntervalRecord]]:
    return (
        [each for each in intervals if each.arm == "policy"],
        [each for each in intervals if each.arm == "baseline"],
    )


def _readings(intervals: Sequence[IntervalRecord]) -> Readings:
    return Readings(
        np.array([each.requests / each.duration_s for each in intervals], np.float64),
        np.array([each.power_w for each in intervals], np.float64),
        np.array([each.duration_s for each in intervals], np.float64),
        np.array([each.block or 0 for each in intervals], np.int64),
    )


def _shared_load(policy: Readings, baseline: Readings) -> float:
    """Return the share of the time at a rate that is within, or near, both arms' ranges."""
    both = joined(policy, baseline)
    lowest_rps = max(policy.rates_rps.min(), baseline.rates_rps.min()) / LOAD_MARGIN
    highest_rps = min(policy.rates_rps.max(), baseline.rates_rps.max()) * LOAD_MARGIN
    is_shared = (lowest_rps <= both.rates_rps) & (both.rates_rps <= highest_rps)
    return float(np.average(is_shared, weights=both.weights_s))


def _without_missing(
    saving: Saving, intervals: Sequence[IntervalRecord]
) -> tuple[Saving, list[IntervalRecord]]:
    """Return the intervals whose power was read, and the saving with notes on the rest."""
    coverage = selection.usual_coverage(intervals)
    # After a reload of the proxy, it is the count of requests that is incomplete.
    read = [
        each for each in intervals if selection.is_read(each, coverage) and each.verdict != "reload"
    ]
    if coverage < 1:
        saving = _noted(
            saving, f"The power is that of {coverage:.0%} of the nodes, as the rest were offline."
        )
    if missing := len(intervals) - len(read):
        note = f"Left out: {missing} of {len(intervals)} intervals, for missing readings."
        if not read:
            note += " `joulepace doctor` on a node shows its power sensors."
        saving = _noted(saving, note)
    return saving, read


def _with_durations(saving: Saving, intervals: Sequence[IntervalRecord]) -> Saving:
    ours, theirs = _by_arm(intervals)
    newest = (ours or theirs)[-1]
    saving = replace(
        saving,
        policy=newest.policy,
        target_ms=newest.target_ms,
        duration_s=math.fsum(each.duration_s for each in ours),
        baseline_duration_s=math.fsum(each.duration_s for each in theirs),
    )
    if handed_back := len([each for each in ours if each.asked_khz is None]):
        note = f"The policy's {len(ours)} intervals include {handed_back} in which it handed back."
        return _noted(saving, note)
    return saving


def _with_latencies(
    saving: Saving,
    ours: Sequence[IntervalRecord],
    theirs: Sequence[IntervalRecord],
    weights: Sequence[Floats] | None = None,
) -> Saving:
    our_weights, their_weights = weights or (np.ones(len(ours)), np.ones(len(theirs)))
    latency_ms, qsr = _latency_and_qsr(ours, our_weights)
    baseline_ms, baseline_qsr = _latency_and_qsr(theirs, their_weights)
    return replace(
        saving,
        latency_ms=latency_ms,
        qsr=qsr,
        baseline_latency_ms=baseline_ms,
        baseline_qsr=baseline_qsr,
    )


def _latency_and_qsr(
    intervals: Sequence[IntervalRecord], weights: Floats
) -> tuple[float, float] | tuple[None, None]:
    judged = [
        (each.latency_ms, each.latency_ms <= each.target_ms, weight)
        for each, weight in zip(intervals, weights, strict=True)
        if each.latency_ms is not None and weight
    ]
    if not judged:
        return None, None
    latencies_ms, met, judged_weights = zip(*judged, strict=True)
    return (
        float(np.average(latencies_ms, weights=judged_weights)),
        float(np.average(met, weights=judged_weights)),
    )


def _with_comparison(saving: Saving, comparison: Comparison) -> Saving:
    kwh_per_w = saving.duration_s / J_PER_KWH
    rate_rps = comparison.rate_rps
    saving = replace(
        saving,
        saved_w=comparison.saved_w,
        ci95_w=comparison.ci95_w,
        saved_kwh=comparison.saved_w * kwh_per_w,
        ci95_kwh=comparison.ci95_w * kwh_per_w,
        power_w=comparison.power_w,
        baseline_power_w=comparison.baseline_power_w,
        energy_per_request_j=comparison.power_w / rate_rps if rate_rps else None,
        baseline_energy_per_request_j=comparison.baseline_power_w / rate_rps if rate_rps else None,
    )
    if abs(comparison.saved_w) <= comparison.ci95_w:
        return _noted(saving, "The interval includes zero, so no difference has been shown.")
    return saving


def _wild_note(count: int, with_wild: Comparison) -> str:
    return (
        f"Left out for a wild power reading: {count} of the intervals. With them, the saving is "
        f"{with_wild.saved_w:.3g} W, give or take {with_wild.ci95_w:.2g}."
    )


def _noted(saving: Saving, note: str) -> Saving:
    return replace(saving, notes=(*saving.notes, note))
