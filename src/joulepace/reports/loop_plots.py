"""The plots of loops: techniques over time, chunks by worker, cost against P, and joules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from joulepace.pool.history import OPENING_CALLS
from joulepace.pool.scheduling.selectors.auto import LADDER
from joulepace.pool.scheduling.selectors.base import SERIAL
from joulepace.reports import drawing
from joulepace.reports.drawing import GREY, INK, PALETTE, label
from joulepace.reports.formats import Loop
from joulepace.reports.page import Picture
from joulepace.reports.units import JOULES, SECONDS, amount, counted, unit_for

# Of techniques or nodes in one plot. The rest are drawn as one.
MAX_NAMES = 9
MAX_COST_PANELS = 12
OTHERS = "(others)"

# So that what `auto` chooses looks the same in every plot.
_COLOURS = {SERIAL: GREY, OTHERS: INK, **dict(zip((*LADDER, "survey"), PALETTE, strict=False))}


class Cost(NamedTuple):
    loop: str
    # What else sets it apart from other runs of the loop.
    variant: str
    workers: float
    # Of one call.
    cost_s: float


def course(loop: Loop) -> Picture:
    history = loop.history
    calls, seconds = np.array((0, *history.calls), dtype=float), np.array((0, *history.seconds))
    totals = _largest({name: (0, *each) for name, each in history.techniques.items()})
    shades = drawing.colours(totals, _COLOURS)
    # Which marks each column shows. Beside a long run, its first calls are shown one by one.
    stride = np.diff(calls).max()
    views = {"Call": (calls % stride == 0) | (calls == calls[-1])}
    if stride > 2:
        views = {f"The first {OPENING_CALLS} calls": calls <= OPENING_CALLS, **views}
    views = {name: marks for name, marks in views.items() if marks.sum() > 1}
    rows, ratios = 1 + (len(totals) > 1), (1, 2.4)[: len(views)]
    all_axes = drawing.panels(0.4 + 1.4 * rows, rows, len(views), sharex="col", width_ratios=ratios)
    choices, times = all_axes[: -len(views)], all_axes[-len(views) :]
    for axes, marks in zip(choices, views.values(), strict=False):
        floor = np.zeros(marks.sum() - 1)
        for name, total in totals.items():
            top = floor + 100 * np.diff(np.array(total, dtype=float)[marks]) / np.diff(calls[marks])
            axes.stairs(top, calls[marks], baseline=floor, fill=True, color=shades[name], lw=0)
            floor = top
        axes.set_ylim(0, 100)
    each_s = [np.diff(seconds[marks]) / np.diff(calls[marks]) for marks in views.values()]
    # The first call may also start workers and load code, and would flatten all the rest.
    top_s = min(max(map(np.max, each_s)), 2.5 * float(np.quantile(each_s[-1], 0.9)))
    size, unit = unit_for(top_s, SECONDS)
    for axes, (name, marks), own_s in zip(times, views.items(), each_s, strict=True):
        axes.stairs(own_s / size, calls[marks], baseline=None, color=INK)
        axes.set(xlabel=name, xlim=(0, calls[marks][-1]), ylim=(0, 1.1 * top_s / size or 1))
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=(1, 2, 5, 10), integer=True))
        axes.grid(axis="y")
    times[0].set_title(f"Time of a call ({unit})")
    caption = f"Over the whole run, a step of the plot is {stride:,.0f} calls. " * bool(stride > 1)
    if choices:
        choices[0].set_title("Techniques chosen (% of calls)")
        drawing.legend(choices[-1], shades)
    else:
        caption += f"Every call was {', '.join(totals)}. "
    caption += "A serial call runs in the caller alone." * (SERIAL in totals)
    return drawing.picture(times[0], f"Techniques and times of {loop.name}", caption)


def timelines(loop: Loop) -> Picture:
    calls = loop.history.timelines
    totals = _largest({name: (0, *each) for name, each in loop.history.techniques.items()})
    shades = drawing.colours([*totals, *(each.technique for each in calls)], _COLOURS)
    heights_in = [0.25 + min(0.22 * len(each.lanes), 3.0) for each in calls]
    longest_s = max(each.seconds for each in calls)
    # On one axis they can be compared, unless one would dwarf another.
    is_shared = longest_s < 5 * min(each.seconds for each in calls)
    height_in = 0.4 + sum(heights_in) + (0.25 if is_shared else 0.6) * len(calls)
    rows = drawing.panels(height_in, len(calls), sharex=is_shared, height_ratios=heights_in)
    for axes, call in zip(rows, calls, strict=True):
        extent_s = longest_s if is_shared else call.seconds
        size, unit = unit_for(extent_s, SECONDS)
        for row, lane in enumerate(call.lanes):
            bars = [
                (a / size, (b - a) / size) for a, b in zip(lane.start_s, lane.end_s, strict=True)
            ]
            # Two tones tell neighbours apart, however thin they are.
            for part, alpha in ((bars[::2], 1.0), (bars[1::2], 0.55)):
                style = {"color": shades[call.technique], "alpha": alpha, "linewidth": 0}
                axes.broken_barh(part, (row - 0.4, 0.8), **style)
        axes.axvline(call.seconds / size, color=INK, linestyle="--", linewidth=0.9)
        named = range(0, len(call.lanes), 1 + len(call.lanes) // 17)
        axes.set_yticks(named, [label(call.lanes[row].name) for row in named])
        title = f"{label(call.technique)}, call {call.call:,}: {counted(call.chunks, 'chunk')}"
        title += f" in {amount(call.seconds, SECONDS)}"
        title += f", {call.joined} to a bar" * (call.joined > 1)
        if call.workers > len(call.lanes):
            title += f"; {len(call.lanes)} of {call.workers} workers"
        elif available_s := call.workers * call.seconds:
            title += (
                f"; {sum(each.computing_s for each in call.lanes) / available_s:.0%} in the body"
            )
        axes.set(title=title, ylim=(len(call.lanes) - 0.4, -0.6))
        axes.set_xlim(0, 1.02 * extent_s / size or 1)
        if axes is rows[-1] or not is_shared:
            axes.set_xlabel(f"Time in the call ({unit})")
    caption = (
        "One call under each of the most used techniques. A bar is a chunk's time in the body, and "
        "ends when its result came. The dashed line is the end of the call."
    )
    return drawing.picture(rows[0], f"Chunks of {loop.name} by worker", caption)


def costs(points: Sequence[Cost], caption: str) -> Picture:
    loops: defaultdict[str, list[Cost]] = defaultdict(list)
    for point in points:
        loops[point.loop].append(point)
    names = list(loops)[:MAX_COST_PANELS]
    columns = 2 if len(names) in (1, 2, 4) else 3
    rows = -(-len(names) // columns)
    all_axes = drawing.panels(2.7 * rows, rows, columns)
    for axes in all_axes[len(names) :]:
        axes.remove()
    for axes, name in zip(all_axes, names, strict=False):
        own = loops[name]
        size, unit = unit_for(max(each.cost_s for each in own), SECONDS)
        for variant, shade in drawing.colours((each.variant for each in own), {}).items():
            runs = [(each.workers, each.cost_s / size) for each in own if each.variant == variant]
            workers = sorted({p for p, _ in runs})
            means = [fmean(cost for p, cost in runs if p == each) for each in workers]
            axes.plot(*zip(*runs, strict=True), "o", color=shade, markersize=5)
            axes.plot(workers, means, color=shade, label=f" {label(variant)}")
        counts = sorted({each.workers for each in own})
        if counts[-1] > 8 * counts[0] > 0:
            axes.set_xscale("log", base=2)
            axes.minorticks_off()
        ticks = counts[:: 1 + len(counts) // 9]
        axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
        axes.set(title=label(name), xlabel="Workers, P", ylabel=f"P·T of a call ({unit})")
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        axes.grid(axis="y")
        axes.legend(fontsize=8)
    if len(loops) > len(names):
        caption += f" Only the first {len(names)} loops are shown."
    return drawing.picture(all_axes[0], "Cost against the number of workers", caption)


def joules(loops: Mapping[str, Loop], caption: str) -> Picture:
    by_node: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(loops))
    for row, loop in enumerate(loops.values()):
        for node in loop.nodes:
            if node.energy_j is not None:
                by_node[node.name][row] = node.energy_j
    parts = _largest(by_node)
    shades = drawing.colours(parts, {OTHERS: INK})
    [axes] = drawing.panels(0.8 + max(0.32 * len(loops), 0.19 * len(parts)))
    size, unit = unit_for(float(np.sum(list(parts.values()), axis=0).max()), JOULES)
    left = np.zeros(len(loops))
    for name, part in parts.items():
        axes.barh(range(len(loops)), np.divide(part, size), 0.62, left, color=shades[name])
        left = left + np.divide(part, size)
    axes.set_yticks(range(len(loops)), [label(name) for name in loops])
    axes.set(title=f"Energy by loop and node ({unit})", ylim=(len(loops) - 0.4, -0.6))
    drawing.legend(axes, shades)
    return drawing.picture(axes, "Energy by loop and node", caption)


def _largest(rows: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    """The largest first, and the sum of those beyond `MAX_NAMES`."""
    names = sorted(rows, key=lambda name: -max(rows[name]))
    if len(names) <= MAX_NAMES:
        return {name: rows[name] for name in names}
    rest = np.sum([rows[name] for name in names[MAX_NAMES - 1 :]], axis=0, dtype=float).tolist()
    return {**{name: rows[name] for name in names[: MAX_NAMES - 1]}, OTHERS: rest}
