"""Tables and progress bars for people. Nothing from outside is ever read as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from joulepace.sim.score import Score
from joulepace.wire.status import LearnedState

_LOAD_UNITS = {"connections": "users", "requests": "requests/s"}


def say(text: object = "") -> None:
    # A pipe has no width, and its reader should get whole rows.
    width = None if sys.stdout.isatty() else 200
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(text, soft_wrap=isinstance(text, str))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        shown.add_column(heading, overflow="fold")
    for row in rows:
        shown.add_row(*map(str, row))
    say(shown)
    say()


def figure(value: float | None, spec: str = ".0f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def mhz(freq_khz: int | None) -> str:
    return figure(freq_khz and freq_khz / 1000)


def energy(energy_j: float, baseline_j: float | None) -> str:
    amount = f"{energy_j:.0f} J" if energy_j < 10_000 else f"{energy_j / 1000:.1f} kJ"
    return f"{amount} ({energy_j / baseline_j - 1:+.0%})" if baseline_j else amount


def technique_shares(uses: Mapping[str, int], calls: int) -> str:
    ranked = sorted(uses.items(), key=lambda pair: -pair[1])
    shares = (f"{name} {count / calls:.0%}" for name, count in ranked[:3])
    return ", ".join(shares).replace(" 0%", " <1%")


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    )


def scores_table(rows: Iterable[tuple[str, Score, Score | None]], statistic: str) -> None:
    """Each row is a label, its score, and the score of the same load at full speed."""
    table(
        ["", "Target met", statistic.capitalize(), "Requests", "Rail energy", "Whole boards"],
        (
            [
                label,
                figure(score.qsr, ".1%"),
                figure(score.latency_ms, unit=" ms"),
                f"{score.requests}" + (f" ({score.failed} failed)" if score.failed else ""),
                energy(score.rail_energy_j, full.rail_energy_j if full else None),
                energy(score.energy_j, full.energy_j if full else None),
            ]
            for label, score, full in rows
        ),
    )


def learned_table(states: Iterable[LearnedState]) -> None:
    table(
        ["Load", "Best MHz", "Evidence", "How"],
        (
            [
                f"{each.load_from:.0f} to {each.load_to:.0f} {_LOAD_UNITS[each.load]}",
                mhz(each.freq_khz),
                each.visits,
                each.origin,
            ]
            for each in states
        ),
    )
