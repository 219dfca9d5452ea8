"""These sections show a controller's state: each service by policy, and the nodes' totals.

A service's history comes as points in time, each of which holds a stretch for each policy and basis
of its intervals.
"""

import dataclasses
import datetime
import itertools
from collections.abc import Iterator, Sequence

from joulepace.controller.store.report_queries import WATCH_ONLY
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.policy_plots import PolicySummary, plot_history, plot_overview
from joulepace.reports.state_file import Match, Service, State, Stretch
from joulepace.reports.units import BASIS_TEXT, JOULES, SECONDS, amount, counted, figure
from joulepace.sim.series import Series
from joulepace.wire.node_info import Basis

# Dates are of no use on an axis that would be empty for most of its length.
MAX_SPAN_RATIO = 4
# A later time than this is not a date, but a broken clock.
MAX_UNIX_S = 1e11
# A line is broken where the time from one point to the next is over this many times its length.
PAUSE_RATIO = 3


def sections(state: State, name: str) -> Iterator[Block]:
    """Yield a section for each service, and one for the nodes' energy."""
    for service in state.services:
        yield from _service_section(service, name)
    if state.nodes:
        yield Heading(f"Nodes: {name}")
        yield "What each node has used since its agent first joined, whatever it was doing."
        yield Table(
            ["Node", "Energy", "Basis"],
            [[total.node, amount(total.energy_j, JOULES), total.basis] for total in state.nodes],
        )


def _service_section(service: Service, name: str) -> Iterator[Block]:
    stretches = [stretch for point in service.points for stretch in point]
    times_s, is_dated = _time_axis(service.points)
    summaries = []
    rows = []
    for policy in dict.fromkeys(stretch.policy for stretch in stretches):
        policy_stretches = _of_policy(stretches, policy)
        match = service.matches.get(policy)
        series = _series(service.points, policy, times_s)
        summary = _summarise(policy, policy_stretches, match, series)
        summaries.append(summary)
        rows.append(_table_row(summary, policy_stretches, match))

    basis = _basis(stretches)
    yield Heading(f"Service {service.name}: {name}")
    yield (
        f"{counted(_total(stretches, 'intervals'), 'interval')}, from "
        f"{_date_text(stretches[0].first_unix_s)} to {_date_text(stretches[-1].last_unix_s)}. "
        f"Energy is {BASIS_TEXT[basis] if basis else 'unknown'}."
    )
    yield _baseline_text(service, stretches)

    axis_label = f"Power is {basis}" if basis else ""
    if service.matches:
        axis_label += f"; % is estimated,\nagainst “{service.baseline}” at the same request rate"
    caption = "QSR counts the intervals that had a latency. The reward has the default parameters."
    if len(summaries) > 1:
        caption = f"The policies ran at different times, and so under different loads. {caption}"
    yield plot_overview(summaries, "Mean power", axis_label, caption, in_watts=True)
    headings = ["Policy", "Intervals", "Time", "Energy", "Mean power", "Estimated saving"]
    yield Table([*headings, "QSR", "PNQ (1/W)", "Reward"], rows)

    point_size = _total(service.points[0], "intervals")
    caption = f"A point is the mean of {counted(point_size, 'interval')}." if point_size > 1 else ""
    if not is_dated:
        caption += " The axis leaves out pauses and jumps of the clock."
    yield plot_history(summaries, caption, is_dated)


def _summarise(
    policy: str, stretches: Sequence[Stretch], match: Match | None, series: Series
) -> PolicySummary:
    saving = None
    if match and match.baseline_j:
        saving = 1 - match.energy_j / match.baseline_j
    judged = _total(stretches, "judged")
    qsr = _total(stretches, "met") / judged if judged else None
    return PolicySummary(policy, _power_w(stretches), saving, qsr, series)


def _table_row(
    summary: PolicySummary, stretches: Sequence[Stretch], match: Match | None
) -> list[str]:
    power_w = summary.usage
    pnq = summary.qsr / power_w if summary.qsr is not None and power_w else None
    return [
        summary.policy,
        f"{_total(stretches, 'intervals'):,.0f}",
        amount(_total(stretches, "seconds"), SECONDS),
        _energy_text(stretches),
        figure(power_w, ".4g", " W"),
        _saving_text(stretches, match, summary.saving),
        figure(summary.qsr, ".1%"),
        figure(pnq, ".4f"),
        figure(_total(stretches, "reward"), ",.1f"),
    ]


def _baseline_text(service: Service, stretches: Sequence[Stretch]) -> str:
    """Say what savings are compared with, or why there are none."""
    basis = _basis(_of_policy(stretches, service.baseline))
    if not basis:
        return (
            "No saving is given, since there is no baseline with a known power. For one, run the "
            'service for a while with policy = "performance", or the controller with --watch-only.'
        )
    what = "the nodes' own governor" if service.baseline == WATCH_ONLY else "full speed"
    baseline = (
        f"The baseline is “{service.baseline}” ({what}), whose power was {BASIS_TEXT[basis]}."
    )
    if not service.matches:
        return f"{baseline} No saving is given, as no other policy has run at its request rates."
    return (
        f"{baseline} It ran at other times, so every saving is an estimate: the baseline's mean "
        "power at the same request rate, less the policy's. Rates that the baseline never saw are "
        "left out, and a change of nodes or software in between counts as saved or lost."
    )


def _of_policy(stretches: Sequence[Stretch], policy: str | None) -> list[Stretch]:
    return [stretch for stretch in stretches if stretch.policy == policy]


def _total(stretches: Sequence[Stretch], field: str) -> float:
    return float(sum(getattr(stretch, field) for stretch in stretches))


def _mean(stretches: Sequence[Stretch], field: str, weight: str = "intervals") -> float | None:
    """Return the mean of `field` where it is known, weighted by the field `weight`."""
    known = [stretch for stretch in stretches if getattr(stretch, field) is not None]
    weighted_sum = sum(getattr(stretch, field) * getattr(stretch, weight) for stretch in known)
    total_weight = _total(known, weight)
    return weighted_sum / total_weight if total_weight else None


def _basis(stretches: Sequence[Stretch]) -> Basis | None:
    """Return the basis of the stretches' energy, which is modelled if any part is."""
    bases = {stretch.basis for stretch in stretches}
    if "modelled" in bases:
        return "modelled"
    return "measured" if "measured" in bases else None


def _power_w(stretches: Sequence[Stretch]) -> float | None:
    """Return the mean power over the time in which it is known."""
    known = [stretch for stretch in stretches if stretch.basis]
    seconds = _total(known, "seconds")
    return _total(known, "energy_j") / seconds if seconds else None


def _energy_text(stretches: Sequence[Stretch]) -> str:
    """List the measured and the modelled joules apart, and the time in which they are unknown."""
    parts = []
    for basis in BASIS_TEXT:
        with_basis = [stretch for stretch in stretches if stretch.basis == basis]
        if with_basis:
            parts.append(f"{amount(_total(with_basis, 'energy_j'), JOULES)} {basis}")
    if not parts:
        return "unknown"
    unknown_s = _total([stretch for stretch in stretches if not stretch.basis], "seconds")
    if unknown_s:
        parts.append(f"{amount(unknown_s, SECONDS)} unknown")
    return ", ".join(parts)


def _saving_text(stretches: Sequence[Stretch], match: Match | None, saving: float | None) -> str:
    seconds = _total(stretches, "seconds")
    if not match or saving is None or not seconds:
        return "-"
    saved = amount(match.baseline_j - match.energy_j, JOULES)
    return f"{saving:.1%} ({saved}), in {match.seconds / seconds:.0%} of its time"


def _time_axis(points: Sequence[Sequence[Stretch]]) -> tuple[list[float], bool]:
    """Return when each point ended, and whether that is a Unix time rather than a running time."""
    elapsed_s = list(itertools.accumulate(_total(point, "seconds") for point in points))
    unix_s = [point[-1].last_unix_s for point in points]
    is_dated = (
        unix_s == sorted(unix_s)
        and 0 <= unix_s[0] < unix_s[-1] < MAX_UNIX_S
        and unix_s[-1] - unix_s[0] <= MAX_SPAN_RATIO * elapsed_s[-1]
    )
    return (unix_s if is_dated else elapsed_s), is_dated


def _series(points: Sequence[Sequence[Stretch]], policy: str, times_s: Sequence[float]) -> Series:
    """Return one policy's series, with gaps where it did not run or the controller paused."""
    gap = (None,) * len(dataclasses.fields(Series))
    rows: list[tuple[float | None, ...]] = []
    intervals = reward = 0.0
    for index, point in enumerate(points):
        stretches = _of_policy(point, policy)
        since_previous_s = times_s[index] - times_s[index - 1]
        follows_pause = index > 0 and since_previous_s > PAUSE_RATIO * _total(point, "seconds")
        if follows_pause or not stretches:
            rows.append(gap)
        if not stretches:
            continue
        intervals += _total(stretches, "intervals")
        reward += _total(stretches, "reward")
        seconds = _total(stretches, "seconds")
        misses_ms = [stretch.missed_ms for stretch in stretches if stretch.missed_ms]
        # The values are in the order of the fields of `Series`.
        rows.append(
            (
                intervals,
                times_s[index],
                reward,
                _mean(stretches, "latency_ms", "judged"),
                _mean(stretches, "target_ms"),
                _total(stretches, "requests") / seconds if seconds else None,
                _power_w(stretches),
                _mean(stretches, "freq_khz"),
                max(misses_ms, default=None),
            )
        )
    return Series(*zip(*rows, strict=True))


def _date_text(unix_s: float) -> str:
    if not 0 <= unix_s < MAX_UNIX_S:
        return "an unknown time"
    return f"{datetime.datetime.fromtimestamp(unix_s, datetime.UTC):%Y-%m-%d %H:%M} UTC"
