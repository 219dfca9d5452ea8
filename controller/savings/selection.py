"""Picks the intervals that a saving may be worked out from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

import numpy as np
from numpy.typing import NDArray

from joulepace.controller.savings.regression import Readings
from joulepace.controller.store.records import IntervalRecord

# This share of a block still shows the heat, the queues and the parked nodes of the one before.
CARRY_OVER_SHARE = 0.2
# An interval's mean power stands for it unless more than this share of its time went unread.
MAX_GAP_SHARE = 0.5
# A power is wild if it is this many times beyond the quartiles of both arms.
WILD_FACTOR = 3.0
# Watched and governed time have a like load if they fall in the same of so many ranges of rate.
LOAD_RANGES = 12


def comparable(intervals: Sequence[IntervalRecord]) -> list[IntervalRecord]:
    """Return the intervals that were run under the same settings as the newest.

    The governor knows neither our policy nor our target, so its time outside the present trial
    counts as watched time, and is judged against the present target.
    """
    ours = (each for each in reversed(intervals) if each.arm == "policy" or each.block)
    newest = next(ours, intervals[-1])
    basis = next((each.basis for each in reversed(intervals) if each.basis), None)
    kept = []
    for each in intervals:
        # The first release did not record the setup.
        if each.setup not in (newest.setup, None) or each.basis not in (basis, None):
            continue
        if (each.policy, each.target_ms) == (newest.policy, newest.target_ms):
            kept.append(each)
        elif each.arm == "baseline":
            kept.append(each._replace(block=None, target_ms=newest.target_ms))
    return kept


def after_carry_over(trial: Sequence[IntervalRecord]) -> list[IntervalRecord]:
    """Return a trial's intervals without the start of each block, which is at least one."""
    blocks = defaultdict(list)
    for each in trial:
        blocks[each.block].append(each)
    lengths_s = [math.fsum(each.duration_s for each in block) for block in blocks.values()]
    usual_s = median_high(lengths_s)
    settled = []
    for block, length_s in zip(blocks.values(), lengths_s, strict=True):
        # A block that was cut short needs as long to settle as any other.
        left_s = CARRY_OVER_SHARE * max(usual_s, length_s) - block[0].duration_s
        for each in block[1:]:
            if left_s < each.duration_s / 2:
                settled.append(each)
            left_s -= each.duration_s
    return settled


def usual_coverage(intervals: Sequence[IntervalRecord]) -> float:
    """Return the share of the nodes that is read in the best quarter of the intervals.

    It is below 1 only if some node is missing nearly all the time. The rest can still be compared.
    """
    shares = sorted(_coverage(each) for each in intervals if each.power_w is not None)
    return shares[3 * len(shares) // 4] if shares else 1.0


def is_read(interval: IntervalRecord, coverage: float) -> bool:
    """Return whether an interval has a power, for most of its time and the usual nodes."""
    return (
        interval.power_w is not None
        and (interval.power_gap_s or 0.0) <= MAX_GAP_SHARE * interval.duration_s
        and _coverage(interval) == coverage
    )


def find_wild(arm: Readings, other: Readings) -> NDArray[np.bool_]:
    """Return which of an arm's powers are far beyond what either arm draws.

    The limits are wide, and widen with an unusual load, since a dear interval that is real must
    count against its arm. A lesser fault stays in, where it widens the saving's interval.
    """
    lows_w, highs_w = np.transpose([np.percentile(a.powers_w, [25, 75]) for a in (arm, other)])
    low_rps, high_rps = np.percentile(arm.rates_rps, [25, 75])
    # One request a second is added, so that an idle service has a ratio too.
    lighter = np.minimum((arm.rates_rps + 1) / (low_rps + 1), 1)
    heavier = np.maximum((arm.rates_rps + 1) / (high_rps + 1), 1)
    is_wild: NDArray[np.bool_] = (arm.powers_w < lighter * lows_w.min() / WILD_FACTOR) | (
        arm.powers_w > heavier**2 * highs_w.max() * WILD_FACTOR
    )
    return is_wild


def at_like_load(
    governed: Readings, watched: Readings
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return weights that give both the same time in each range of load. Some may be zero."""
    width_rps = min(governed.rates_rps.max(), watched.rates_rps.max()) / LOAD_RANGES or 1.0
    # The ranges are centred on the highest rate, so that a steady load falls in just one.
    ours, theirs = (
        np.minimum(np.rint(arm.rates_rps / width_rps), LOAD_RANGES + 1).astype(np.int64)
        for arm in (governed, watched)
    )
    governed_s = np.bincount(ours, governed.weights_s, LOAD_RANGES + 2)
    watched_s = np.bincount(theirs, watched.weights_s, LOAD_RANGES + 2)
    return (
        np.where(watched_s[ours] > 0, governed.weights_s, 0.0),
        watched.weights_s * governed_s[theirs] / watched_s[theirs],
    )


def _coverage(interval: IntervalRecord) -> float:
    return 1.0 if interval.power_coverage is None else interval.power_coverage
