"""These plots compare policies: their totals side by side, and their history over time."""

import datetime
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.dates
import numpy as np

from joulepace.qtm.packets import Field
from joulepace.reports import drawing
from joulepace.reports.drawing import GREY, INK, PALETTE, as_array, short_label
from joulepace.reports.page import Picture
from joulepace.reports.units import JOULES, SECONDS, unit_for
from joulepace.sim.series import Series

# matplotlib counts dates in days.
DAY_S = 86400.0

_COLOURS = {"performance": GREY, "model": PALETTE[0], "isit-tql": PALETTE[1], "oracle": INK}
# The history can have a panel for each of these fields of `Series`, with a title and a divisor.
_PANELS = {
    "latency_ms": ("Latency (ms)", 1.0),
    "freq_khz": ("Frequency (MHz)", 1000.0),
    "power_w": ("Power (W)", 1.0),
    "requests_per_s": ("Requests a second", 1.0),
}


@dataclass(frozen=True)
class PolicySummary:
    """This is what the plots show of one policy. None stands for an unknown value."""

    policy: str
    # It is in joules, or in watts where the policies have not met the same load.
    usage: float | None
    # It is a share of the baseline's usage.
    saving: float | None
    qsr: float | None
    series: Series
    # This part of the usage is the processor's and the memory's.
    rail_usage: float | None = None
    # An error is half the width of a 95% confidence interval.
    usage_error: float | None = None
    qsr_error: float | None = None


def plot_overview(
    summaries: Sequence[PolicySummary],
    title: str,
    baseline_label: str,
    caption: str,
    in_watts: bool = False,
) -> Picture:
    """Plot each policy's energy, share of targets met and cumulative reward, side by side.

    `baseline_label` goes under the bars, so that the picture can be passed on alone.
    """
    colours = drawing.assign_colours((summary.policy for summary in summaries), _COLOURS)
    usage_axes, qsr_axes, reward_axes = drawing.panels(
        max(2.7, 1.3 + 0.3 * len(summaries)), 1, 3, width_ratios=(1.25, 0.85, 1.3)
    )
    largest = max(summary.usage or 0.0 for summary in summaries)
    size, unit = (1.0, "W") if in_watts else unit_for(largest, JOULES)
    decimals = _decimals(largest / size)
    for row, summary in enumerate(summaries):
        colour = colours[summary.policy]
        _draw_usage(usage_axes, row, summary, size, decimals, colour)
        text = "no requests" if summary.qsr is None else f"{summary.qsr:.1%}"
        _draw_bar(qsr_axes, row, summary.qsr, summary.qsr_error, 0.01, text, color=colour)
        intervals = as_array((0, *summary.series.intervals))
        rewards = as_array((0, *summary.series.reward))
        is_known = np.isfinite(rewards)
        reward_axes.plot(intervals[is_known], rewards[is_known], color=colour)
    margin = 0.6 + max(0, 3 - len(summaries)) / 2
    limits = (len(summaries) - 1 + margin, -margin)
    labels = [short_label(summary.policy) for summary in summaries]
    usage_axes.set_yticks(range(len(summaries)), labels)
    usage_axes.set(title=f"{title} ({unit})", xlabel=baseline_label, ylim=limits)
    usage_axes.set_xlim(0, 1.55 * largest / size or 1)
    qsr_axes.set(
        title="Target met (QSR, %)", xlim=(0, 135), xticks=(0, 50, 100), yticks=(), ylim=limits
    )
    reward_axes.set(title="Cumulative reward", xlabel="Interval")
    reward_axes.grid(axis="y")
    drawing.add_legend(reward_axes, colours)
    return drawing.to_picture(usage_axes, "Energy, QoS and cumulative reward by policy", caption)


def _decimals(largest: float) -> int:
    """Return how many decimals give about three significant digits."""
    if largest < 20:
        return 2
    if largest < 200:
        return 1
    return 0


def _draw_usage(
    axes: Any, row: int, summary: PolicySummary, size: float, decimals: int, colour: str
) -> None:
    """Draw one policy's bar of energy or power, in which the rails' part is darker."""
    text = "unknown" if summary.usage is None else f"{summary.usage / size:,.{decimals}f}"
    if summary.saving is not None:
        text += f" ({-summary.saving:+.0%})".replace("-", "\N{MINUS SIGN}")
    alpha = 1.0 if summary.rail_usage is None else 0.45
    _draw_bar(axes, row, summary.usage, summary.usage_error, size, text, color=colour, alpha=alpha)
    axes.barh(row, (summary.rail_usage or 0.0) / size, 0.62, color=colour)


def _draw_bar(
    axes: Any,
    row: int,
    value: float | None,
    error: float | None,
    size: float,
    text: str,
    **style: Any,
) -> None:
    """Draw a bar in units of `size`, with its error bar and with `text` at its end."""
    length = (value or 0.0) / size
    error_length = abs(error or 0.0) / size
    axes.barh(row, length, 0.62, **style)
    if error_length:
        axes.errorbar(length, row, xerr=error_length, color=INK, linewidth=1, capsize=2)
    # A wide interval must not push the text out of the plot.
    end = length + min(error_length, 0.08 * abs(length))
    position = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(text, (end, row), bbox=box, **position)


def plot_history(
    summaries: Sequence[PolicySummary], caption: str, is_dated: bool = False
) -> Picture:
    """Plot latency, frequency, power and load over time. With `is_dated`, times are Unix times."""
    colours = drawing.assign_colours((summary.policy for summary in summaries), _COLOURS)
    all_series = [summary.series for summary in summaries]
    panels = {
        field: panel
        for field, panel in _PANELS.items()
        if field == "latency_ms" or any(any(getattr(series, field)) for series in all_series)
    }
    ratios = [1.6, *[1] * (len(panels) - 1)]
    height_in = 0.4 + 1.35 * sum(ratios)
    all_axes = drawing.panels(height_in, len(panels), sharex=True, height_ratios=ratios)
    latency_axes, bottom_axes = all_axes[0], all_axes[-1]
    times_s = [time_s or 0.0 for series in all_series for time_s in series.time_s]
    size, unit = (DAY_S, "") if is_dated else unit_for(max(times_s, default=0.0), SECONDS)
    top_ms = _latency_axis_top_ms(all_series)
    for summary in summaries:
        series = summary.series
        colour = colours[summary.policy]
        times = as_array(series.time_s) / size
        for axes, (field, (_, divisor)) in zip(all_axes, panels.items(), strict=True):
            _draw_line(axes, times, as_array(getattr(series, field)) / divisor, colour)
        targets_ms = as_array(series.target_ms)
        latency_axes.plot(times, targets_ms, color=INK, linestyle="--", linewidth=0.9)
        missed_ms = np.minimum(as_array(series.missed_ms), 0.97 * top_ms)
        latency_axes.plot(times, missed_ms, "x", color=colour, markersize=4)
    for axes, (title, _) in zip(all_axes, panels.values(), strict=True):
        axes.set(title=title, ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(axis="y")
    latency_axes.set_ylim(0, top_ms or None)
    if is_dated:
        # The classes of this module have no type hints.
        dates: Any = matplotlib.dates
        ticks = dates.AutoDateLocator(datetime.UTC)
        bottom_axes.xaxis.set_major_locator(ticks)
        bottom_axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks, datetime.UTC))
    bottom_axes.set_xlabel("Time (UTC)" if is_dated else f"Running time ({unit})")
    drawing.add_legend(latency_axes, colours)
    marks = "The dashed line is the target. A cross marks the worst miss of a point."
    return drawing.to_picture(latency_axes, "Latency and load over time", f"{caption} {marks}")


def _latency_axis_top_ms(all_series: Sequence[Series]) -> float:
    """Return twice the target, or more if a policy always misses. Its probes may go off the top."""
    top_ms = 2 * max((ms or 0.0 for series in all_series for ms in series.target_ms), default=0.0)
    for series in all_series:
        known_ms = [ms for ms in series.latency_ms if ms]
        if known_ms:
            top_ms = max(top_ms, 1.5 * statistics.median(known_ms))
    return top_ms


def _draw_line(axes: Any, times: Field, values: Field, colour: str) -> None:
    axes.plot(times, values, color=colour, linewidth=1.1)
    # A line leaves out a point that has no neighbour, so such points get a dot.
    is_known = np.pad(np.isfinite(values), 1)
    is_alone = is_known[1:-1] & ~is_known[:-2] & ~is_known[2:]
    axes.plot(times[is_alone], values[is_alone], ".", color=colour, markersize=4)
