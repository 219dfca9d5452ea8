"""The sections for a controller's state: each service by policy, and the nodes' totals."""

import datetime
import itertools
from collections.abc import Iterator, Sequence

from joulepace.cli.display import figure
from joulepace.reports.page import Block, Heading, Table
from joulepace.reports.policy_plots import Entrant, course, overview
from joulepace.reports.state_file import WATCHED, Match, Service, State, Stretch
from joulepace.reports.units import JOULES, ORIGIN, SECONDS, amount, counted
from joulepace.sim.series import Series
from joulepace.wire.node_info import Basis

# Dates are of no use on an axis that would be empty for most of its length.
MAX_SPAN_RATIO = 4
MAX_UNIX_S = 1e11


def sections(state: State, name: str) -> Iterator[Block]:
    for service in state.services:
        yield from _service(service, name)
    if state.nodes:
        yield Heading(f"Nodes: {name}")
        yield "What each node has used since its agent first joined, whatever it was doing."
        yield Table(
            ["Node", "Energy", "Basis"],
            [[each.node, amount(each.energy_j, JOULES), each.basis] for each in state.nodes],
        )


def _service(service: Service, name: str) -> Iterator[Block]:
    stretches = [each for point in service.points for each in point]
    times_s, is_dated = _clock(service.points)
    entrants, rows = [], []
    for policy in dict.fromkeys(each.policy for each in stretches):
        own = [each for each in stretches if each.policy == policy]
        match, power_w = service.matches.get(policy), _power_w(own)
        saving = 1 - match.energy_j / match.baseline_j if match and match.baseline_j else None
        qsr = _total(own, "met") / judged if (judged := _total(own, "judged")) else None
        series = _series(service.points, policy, times_s)
        entrants.append(Entrant(policy, power_w, saving, qsr, series))
        rows.append(
            [
                policy,
                f"{_total(own, 'intervals'):,.0f}",
                amount(_total(own, "seconds"), SECONDS),
                _energy(own),
                figure(power_w, ".4g", " W"),
                _saved(own, match, saving),
                figure(qsr, ".1%"),
                figure(qsr / power_w if qsr is not None and power_w else None, ".4f"),
                figure(_total(own, "reward"), ",.1f"),
            ]
        )
    yield Heading(f"Service {service.name}: {name}")
    yield (
        f"{counted(_total(stretches, 'intervals'), 'interval')}, from "
        f"{_date(stretches[0].first_unix_s)} to {_date(stretches[-1].last_unix_s)}. "
        + (f"Energy is {ORIGIN[basis]}." if (basis := _basis(stretches)) else "Energy is unknown.")
    )
    yield _baseline(service, stretches)
    axis = f"Power is {basis}" if basis else ""
    if service.matches:
        axis += f"; % is estimated,\nagainst “{service.baseline}” at the same request rate"
    yield overview(
        entrants,
        "Mean power",
        axis,
        "The policies ran at different times, and so under different loads. " * (len(rows) > 1)
        + "QSR counts the intervals that had a latency. The reward has the default parameters.",
        in_watts=True,
    )
    headings = ["Policy", "Intervals", "Time", "Energy", "Mean power", "Estimated saving"]
    yield Table([*headings, "QSR", "PNQ (1/W)", "Reward"], rows)
    size = _total(service.points[0], "intervals")
    caption = f"A point is the mean of {counted(size, 'interval')}." if size > 1 else ""
    if not is_dated:
        caption += " The axis leaves out pauses and jumps of the clock."
    yield course(entrants, caption, is_dated)


def _baseline(service: Service, stretches: Sequence[Stretch]) -> str:
    basis = _basis([each for each in stretches if each.policy == service.baseline])
    if not basis:
        return (
            "No saving is given, since there is no baseline with a known power. For one, run the "
            'service for a while with policy = "performance", or the controller with --watch-only.'
        )
    what = "the nodes' own governor" if service.baseline == WATCHED else "full speed"
    baseline = f"The baseline is “{service.baseline}” ({what}), whose power was {ORIGIN[basis]}."
    if not service.matches:
        return f"{baseline} No saving is given, as no other policy has run at its request rates."
    return (
        f"{baseline} It ran at other times, so every saving is an estimate: the baseline's mean "
        "power at the same request rate, less the policy's. Rates that the baseline never saw are "
        "left out, and a change of nodes or software in between counts as saved or lost."
    )


def _total(stretches: Sequence[Stretch], name: str) -> float:
    return float(sum(getattr(each, name) for each in stretches))


def _mean(stretches: Sequence[Stretch], name: str, weight: str = "intervals") -> float | None:
    known = [each for each in stretches if getattr(each, name) is not None]
    weighted = sum(getattr(each, name) * getattr(each, weight) for each in known)
    return weighted / total if (total := _total(known, weight)) else None


def _basis(stretches: Sequence[Stretch]) -> Basis | None:
    """Modelled if any part is."""
    bases = {each.basis for each in stretches}
    return "modelled" if "modelled" in bases else "measured" if "measured" in bases else None


def _power_w(stretches: Sequence[Stretch]) -> float | None:
    metered = [each for each in stretches if each.basis]
    return _total(metered, "energy_j") / s if (s := _total(metered, "seconds")) else None


def _energy(own: Sequence[Stretch]) -> str:
    parts = [
        f"{amount(_total(some, 'energy_j'), JOULES)} {basis}"
        for basis in ORIGIN
        if (some := [each for each in own if each.basis == basis])
    ]
    if parts and (gap_s := _total([each for each in own if not each.basis], "seconds")):
        parts.append(f"{amount(gap_s, SECONDS)} unknown")
    return ", ".join(parts) or "unknown"


def _saved(own: Sequence[Stretch], match: Match | None, saving: float | None) -> str:
    if not match or saving is None or not (seconds := _total(own, "seconds")):
        return "-"
    saved = amount(match.baseline_j - match.energy_j, JOULES)
    return f"{saving:.1%} ({saved}), in {match.seconds / seconds:.0%} of its time"


def _clock(points: Sequence[Sequence[Stretch]]) -> tuple[list[float], bool]:
    """When each point ended, and whether that is a Unix time."""
    elapsed_s = list(itertools.accumulate(_total(point, "seconds") for point in points))
    unix_s = [point[-1].last_unix_s for point in points]
    is_dated = (
        unix_s == sorted(unix_s)
        and 0 <= unix_s[0] < unix_s[-1] < MAX_UNIX_S
        and unix_s[-1] - unix_s[0] <= MAX_SPAN_RATIO * elapsed_s[-1]
    )
    return (unix_s if is_dated else elapsed_s), is_dated


def _series(points: Sequence[Sequence[Stretch]], policy: str, times_s: Sequence[float]) -> Series:
    gap = (None,) * 9
    rows: list[tuple[float | None, ...]] = []
    intervals = reward = 0.0
    for at, point in enumerate(points):
        own = [each for each in point if each.policy == policy]
        is_late = at and times_s[at] - times_s[at - 1] > 3 * _total(point, "seconds")
        if is_late or not own:
            rows.append(gap)
        if own:
            intervals, reward = intervals + _total(own, "intervals"), reward + _total(own, "reward")
            seconds = _total(own, "seconds")
            rows.append(
                (
                    *(intervals, times_s[at], reward),
                    *(_mean(own, "latency_ms", "judged"), _mean(own, "target_ms")),
                    _total(own, "requests") / seconds if seconds else None,
                    *(_power_w(own), _mean(own, "freq_khz")),
                    max((each.missed_ms for each in own if each.missed_ms), default=None),
                )
            )
    return Series(*zip(*rows, strict=True))


def _date(unix_s: float) -> str:
    if not 0 <= unix_s < MAX_UNIX_S:
        return "an unknown time"
    return f"{datetime.datetime.fromtimestamp(unix_s, datetime.UTC):%Y-%m-%d %H:%M} UTC"
