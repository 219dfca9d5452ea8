"""Reads a traffic trace: a table with a time and a count of requests in each row."""

import bisect
import itertools
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from joulepace.common.errors import InputError
from joulepace.common.files import read_text
from joulepace.sim.trace_cells import Cell, TraceError, counts_of, number, time_s, times_s
from joulepace.sim.trace_table import Table, read_table

MAX_BYTES = 64 << 20
MAX_STEPS = 10_000_000
# This is how Prometheus names a counter.
_COUNTER_NAME = re.compile(r"\w+_(total|count)(\{.*\})?")


@dataclass(frozen=True)
class Trace:
    """A trace has the number of requests in each of some equally long periods."""

    counts: Sequence[float]
    step_s: float
    # These tell the user what was assumed in reading it.
    notes: Sequence[str] = field(default=(), compare=False)


class _Row(NamedTuple):
    """This is a chosen row's time, and its place among the table's rows."""

    time_s: float
    place: int
    time: Cell


def read_trace(path: Path, start: str | None = None, end: str | None = None) -> Trace:
    """Read the rows from `start` up to `end`: equal steps, or the intervals of `history`."""
    try:
        table = read_table(read_text(path, MAX_BYTES))
        rows = _chosen_rows(table, start, end)
        is_history = {"service", "duration_s"} <= set(table.names)
        trace = _from_history(table, rows) if is_history else _from_equal_steps(table, rows)
        if not any(trace.counts):
            raise TraceError("the selected rows hold no request")
    except TraceError as error:
        raise InputError(f"{path}: {error}") from None
    return trace


def _chosen_rows(table: Table, start: str | None, end: str | None) -> list[_Row]:
    cells = table.column(table.time_column)
    times = times_s(cells, table.time_title)
    rows = sorted(map(_Row, times, itertools.count(), cells))
    low_s = _bound_s("--from", start) if start else -math.inf
    high_s = _bound_s("--to", end) if end else math.inf
    chosen = [row for row in rows if low_s <= row.time_s < high_s]
    if len(chosen) < 2:
        first, last = rows[0].time.text, rows[-1].time.text
        raise TraceError(f"fewer than two rows are selected; it runs from {first} to {last}")
    return chosen


def _bound_s(option: str, text: str) -> float:
    bound_s = time_s(text)
    if bound_s is None or bound_s != time_s(text, day_first=True):
        raise InputError(f"{option} {text!r} is not a clear time; write 1995-07-13T06:00")
    return bound_s


def _cells(table: Table, column: int, rows: Sequence[_Row]) -> list[Cell]:
    cells = table.column(column)
    return [cells[row.place] for row in rows]


def _from_equal_steps(table: Table, rows: Sequence[_Row]) -> Trace:
    _check_no_repeats(rows)
    _check_spacing(rows)
    counts = counts_of(_cells(table, table.count_column, rows), table.separator)
    step_s = (rows[-1].time_s - rows[0].time_s) / (len(rows) - 1)
    if table.is_named:
        return Trace(counts, step_s)
    name = table.names[table.count_column][:80]
    if _COUNTER_NAME.fullmatch(name) and counts == sorted(counts):
        raise TraceError(
            f"{name!r} never falls, so it may be a running total; export its rate, "
            "or else name the column `requests`"
        )
    column = repr(name) if name else table.count_column + 1
    return Trace(
        counts, step_s, [f"the column {column} is taken as the requests in each {step_s:g} s"]
    )


def _from_history(table: Table, rows: Sequence[_Row]) -> Trace:
    """Put one service's intervals end to end, and take their rates at equal steps.

    Intervals differ in length, and there are none while the controller is stopped.
    """
    services = sorted({cell.text for cell in _cells(table, table.names.index("service"), rows)})
    if len(services) > 1:
        raise TraceError(
            f"it holds several services ({', '.join(services[:10])}); "
            "export one, with `joulepace history --service NAME`"
        )
    _check_no_repeats(rows)
    counts = counts_of(_cells(table, table.count_column, rows), table.separator)
    duration_cells = _cells(table, table.names.index("duration_s"), rows)
    durations_s = [number(cell, "a duration") for cell in duration_cells]
    ends_s = list(itertools.accumulate(durations_s))
    # Two digits take the jitter off the usual length.
    step_s = float(f"{statistics.median_high(durations_s):.2g}")
    if not 0 < ends_s[-1] < MAX_STEPS * step_s:
        raise TraceError("its durations are damaged; export it again, with `joulepace history`")
    steps = range(max(round(ends_s[-1] / step_s), 1))
    places = (bisect.bisect_left(ends_s, (step + 0.5) * step_s, hi=len(rows) - 1) for step in steps)
    levels = [counts[at] * step_s / max(durations_s[at], step_s / 1000) for at in places]
    gaps_s = [
        gap_s
        for (before, row), duration_s in zip(itertools.pairwise(rows), durations_s[1:], strict=True)
        if (gap_s := row.time_s - duration_s - before.time_s) > step_s / 2
    ]
    note = f"{sum(gaps_s):.0f} s in which nothing was recorded are left out"
    return Trace(levels, step_s, [note] if gaps_s else [])


def _check_no_repeats(rows: Sequence[_Row]) -> None:
    for before, row in itertools.pairwise(rows):
        if row.time_s == before.time_s:
            raise TraceError(
                f"line {row.time.line}: the time {row.time.text} appears twice; keep one series, "
                "with its seconds, and in UTC if the clocks changed"
            )


def _check_spacing(rows: Sequence[_Row]) -> None:
    steps = [(row.time_s - before.time_s, row.time) for before, row in itertools.pairwise(rows)]
    usual_s = statistics.median_low(step_s for step_s, _ in steps)
    for step_s, time in steps:
        if abs(step_s - usual_s) > usual_s / 4 > 0:
            advice = "give quiet times a row with 0, or narrow --from and --to"
            if step_s - usual_s == 3600:
                advice = f"if the clocks changed, export it in UTC; else {advice}"
            raise TraceError(
                f"line {time.line}: {time.text} comes {step_s:g} s after the row before, and most "
                f"are {usual_s:g} s apart; {advice}"
            )
