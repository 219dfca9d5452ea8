"""The section for what named loops have learned, from a pool's or a controller's state."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from joulepace.learning.profiles import LoopProfile
from joulepace.pool.scheduling.selectors.auto import CHOICES
from joulepace.reports import loop_plots
from joulepace.reports.loop_plots import Cost
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.units import SECONDS, amount

MAX_ROWS = 200
# A logarithm beyond this is no time.
MAX_LOG = 50


def section(loops: Mapping[str, Sequence[LoopProfile]], name: str) -> Iterator[Block]:
    lessons = [
        (loop, lesson)
        for loop, own in loops.items()
        for lesson in sorted(own, key=lambda each: (each.selector, each.n, each.workers))
    ]
    yield Heading(f"What loops have learned: {name}")
    yield (
        "A state file holds lessons, by size to the nearest power of two, and no history. For "
        "techniques over time, chunks and joules, report on a file from pool.save_stats() or on "
        "the output of qtm --json."
    )
    yield Table(
        ["Loop", "Selector", "Size", "Workers", "Best", "Its call", "Rivals"],
        [
            [loop, each.selector, f"{each.n:,}", each.workers, *_verdict(each)]
            for loop, each in lessons[:MAX_ROWS]
        ],
    )
    if len(lessons) > MAX_ROWS:
        yield f"Only the first {MAX_ROWS} of {len(lessons):,} lessons are listed."
    points = [
        Cost(loop, f"auto, n ≈ {each.n:,}", each.workers, each.workers * call_s)
        for loop, each in lessons
        if (call_s := _call_s(each))
    ]
    if points:
        caption = "Cost against P: the workers times the latest calls of auto's favourite."
        yield loop_plots.costs(points, caption)


def _call_s(lesson: LoopProfile) -> float | None:
    if lesson.selector != "auto" or "level" not in lesson.values:
        return None
    return lesson.n * math.exp(min(lesson.values["level"], MAX_LOG))


def _verdict(lesson: LoopProfile) -> tuple[str, str, str]:
    if lesson.selector == "auto":
        # Each is the logarithm of its time over the favourite's.
        gaps = {name: gap for name, gap in lesson.values.items() if name in CHOICES}
        ranked = sorted(gaps, key=gaps.__getitem__)
        rivals = [
            f"{name} {math.expm1(min(gaps[name] - gaps[ranked[0]], MAX_LOG)):+.0%} time"
            for name in ranked[1:]
        ]
    elif lesson.selector == "energy":
        return "-", "-", "(a model of time and power by frequency)"
    else:
        # A Q-value is named by the last technique and the next.
        values = defaultdict(list)
        for key, q in lesson.values.items():
            if " " in key:
                values[key.partition(" ")[2]].append(q)
        means = {name: fmean(each) for name, each in values.items()}
        ranked = sorted(means, key=lambda name: -means[name])
        rivals = [f"{name} Q {means[name] - means[ranked[0]]:+.2f}" for name in ranked[1:]]
    call_s = _call_s(lesson)
    best = ranked[0] if ranked else "-"
    return best, amount(call_s, SECONDS) if call_s else "-", ", ".join(rivals)
