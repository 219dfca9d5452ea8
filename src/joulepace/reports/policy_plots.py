"""Policies side by side: energy, QoS and cumulative reward, and then the course of each."""

import datetime
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.dates
import numpy as np

from joulepace.qtm.packets import Field
from joulepace.reports import drawing
from joulepace.reports.drawing import GREY, INK, PALETTE, column, label
from joulepace.reports.page import Picture
from joulepace.reports.units import JOULES, SECONDS, unit_for
from joulepace.sim.series import Series

_COLOURS = {"performance": GREY, "model": PALETTE[0], "isit-tql": PALETTE[1], "oracle": INK}


@dataclass(frozen=True)
class Entrant:
    policy: str
    # In joules, or in watts where the policies have not met the same load. None: unknown.
    usage: float | None
    # As a share of the baseline's.
    saving: float | None
    qsr: float | None
    series: Series
    # The part of the usage that is the processor's and the memory's.
    rails: float | None = None
    # Half of a 95% interval.
    usage_error: float | None = None
    qsr_error: float | None = None


def overview(
    entrants: Sequence[Entrant], title: str, baseline: str, caption: str, in_watts: bool = False
) -> Picture:
    """`baseline` goes under the bars, so that the picture can be passed on alone."""
    shades = drawing.colours((each.policy for each in entrants), _COLOURS)
    usage, qos, rewards = drawing.panels(
        max(2.7, 1.3 + 0.3 * len(entrants)), 1, 3, width_ratios=(1.25, 0.85, 1.3)
    )
    largest = max(each.usage or 0.0 for each in entrants)
    size, unit = (1.0, "W") if in_watts else unit_for(largest, JOULES)
    decimals = (largest / size < 200) + (largest / size < 20)
    for row, each in enumerate(entrants):
        shade = shades[each.policy]
        text = "unknown" if each.usage is None else f"{each.usage / size:,.{decimals}f}"
        text += "" if each.saving is None else f" ({-each.saving:+.0%})".replace("-", "\u2212")
        faint = 1.0 if each.rails is None else 0.45
        _bar(usage, row, each.usage, each.usage_error, size, text, color=shade, alpha=faint)
        usage.barh(row, (each.rails or 0.0) / size, 0.62, color=shade)
        text = "no requests" if each.qsr is None else f"{each.qsr:.1%}"
        _bar(qos, row, each.qsr, each.qsr_error, 0.01, text, color=shade)
        totals = column((0, *each.series.intervals)), column((0, *each.series.reward))
        known = np.isfinite(totals[1])
        rewards.plot(totals[0][known], totals[1][known], color=shade)
    margin = 0.6 + max(0, 3 - len(entrants)) / 2
    rows, limits = range(len(entrants)), (len(entrants) - 1 + margin, -margin)
    usage.set_yticks(rows, [label(each.policy) for each in entrants])
    usage.set(title=f"{title} ({unit})", xlabel=baseline, ylim=limits)
    usage.set_xlim(0, 1.55 * largest / size or 1)
    qos.set(title="Target met (QSR, %)", xlim=(0, 135), xticks=(0, 50, 100), yticks=(), ylim=limits)
    rewards.set(title="Cumulative reward", xlabel="Interval")
    rewards.grid(axis="y")
    drawing.legend(rewards, shades)
    return drawing.picture(usage, "Energy, QoS and cumulative reward by policy", caption)


def _bar(
    axes: Any,
    row: int,
    value: float | None,
    error: float | None,
    size: float,
    text: str,
    **style: Any,
) -> None:
    length, reach = (value or 0.0) / size, abs(error or 0.0) / size
    axes.barh(row, length, 0.62, **style)
    if reach:
        axes.errorbar(length, row, xerr=reach, color=INK, linewidth=1, capsize=2)
    # A wide interval must not push the text out of the plot.
    end = length + min(reach, 0.08 * abs(length))
    place = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(text, (end, row), bbox=box, **place)


def course(entrants: Sequence[Entrant], caption: str, is_dated: bool = False) -> Picture:
    """With `is_dated`, the times are Unix times."""
    shades = drawing.colours((each.policy for each in entrants), _COLOURS)
    wanted = {
        "latency_ms": ("Latency (ms)", 1.0),
        "freq_khz": ("Frequency (MHz)", 1000.0),
        "power_w": ("Power (W)", 1.0),
        "requests_per_s": ("Requests a second", 1.0),
    }
    shown = {
        name: each
        for name, each in wanted.items()
        if name == "latency_ms" or any(any(getattr(one.series, name)) for one in entrants)
    }
    ratios = [1.6, *[1] * (len(shown) - 1)]
    rows = drawing.panels(0.4 + 1.35 * sum(ratios), len(shown), sharex=True, height_ratios=ratios)
    latest_s = max((at or 0.0 for each in entrants for at in each.series.time_s), default=0.0)
    size, unit = (86400.0, "") if is_dated else unit_for(latest_s, SECONDS)
    top_ms = 2 * max((ms or 0.0 for each in entrants for ms in each.series.target_ms), default=0.0)
    # Probes may go off the top, but a policy that always misses must not.
    for each in entrants:
        if known_ms := [ms for ms in each.series.latency_ms if ms]:
            top_ms = max(top_ms, 1.5 * statistics.median(known_ms))
    for each in entrants:
        times, shade = column(each.series.time_s) / size, shades[each.policy]
        for axes, (name, (_, scale)) in zip(rows, shown.items(), strict=True):
            _line(axes, times, column(getattr(each.series, name)) / scale, shade)
        rows[0].plot(times, column(each.series.target_ms), color=INK, linestyle="--", linewidth=0.9)
        missed_ms = np.minimum(column(each.series.missed_ms), 0.97 * top_ms)
        rows[0].plot(times, missed_ms, "x", color=shade, markersize=4)
    for axes, (title, _) in zip(rows, shown.values(), strict=True):
        axes.set(title=title, ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(axis="y")
    rows[0].set_ylim(0, top_ms or None)
    if is_dated:
        # Its classes have no types.
        dates: Any = matplotlib.dates
        ticks = dates.AutoDateLocator(datetime.UTC)
        rows[-1].xaxis.set_major_locator(ticks)
        rows[-1].xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks, datetime.UTC))
    rows[-1].set_xlabel("Time (UTC)" if is_dated else f"Running time ({unit})")
    drawing.legend(rows[0], shades)
    marks = "The dashed line is the target. A cross marks the worst miss of a point."
    return drawing.picture(rows[0], "Latency and load over time", f"{caption} {marks}")


def _line(axes: Any, times: Field, values: Field, shade: str) -> None:
    axes.plot(times, values, color=shade, linewidth=1.1)
    # A line leaves out a point that has no neighbour.
    known = np.pad(np.isfinite(values), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    axes.plot(times[alone], values[alone], ".", color=shade, markersize=4)
