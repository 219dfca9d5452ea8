"""This module reads a traffic trace: a table with a time and a count of requests in each row."""

import contextlib
import csv
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from dateutil import parser as dates

from joulepace.common.errors import InputError
from joulepace.common.files import read_text

MAX_BYTES = 64 << 20
# No time or count is longer than this.
MAX_CELL_CHARS = 80
# The header is looked for this far down, past titles and comments.
MAX_TITLE_ROWS = 50
_TIME_COLUMN = re.compile(r"time(stamp)?|date(.?time)?|epoch|time.?\(?s\)?|seconds")
_COUNT_COLUMN = re.compile(r"requests?(.?count)?|count|hits")
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d++)?", re.IGNORECASE | re.ASCII)
# No trace in seconds reaches this. One that does counts thousandths, millionths or billionths.
_MAX_TIME_S = 1e11
_DAY_S = 86_400
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d[0-5]\d([0-5]\d)?)?")


@dataclass(frozen=True)
class Trace:
    """A trace has the number of requests in each of some equally long periods."""

    counts: Sequence[float]
    step_s: float


@dataclass(frozen=True)
class _Row:
    """This is one row of a trace file, with its line number and its two cells as text."""

    line: int
    time: str
    count: str


class _Header(NamedTuple):
    """This is the header of a trace file, and what it says of the rows below."""

    line: int
    separator: str
    cells: list[str]
    time_column: int
    count_column: int


def read_trace(path: Path, start: str | None = None, end: str | None = None) -> Trace:
    """Read the rows from `start` up to `end`, which must be equally spaced in time."""
    try:
        rows = _rows(read_text(path, MAX_BYTES).split("\n"))
        times_s = _times_s(rows)
        low_s = _bound_s("--from", start) if start else -math.inf
        high_s = _bound_s("--to", end) if end else math.inf
        timed_rows = zip(times_s, rows, strict=True)
        chosen = [(time_s, row) for time_s, row in timed_rows if low_s <= time_s < high_s]
        chosen.sort(key=lambda pair: pair[0])
        if len(chosen) < 2:
            first = rows[times_s.index(min(times_s))].time
            last = rows[times_s.index(max(times_s))].time
            raise _TraceError(f"fewer than two rows are selected; it runs from {first} to {last}")
        _check_spacing(chosen)
        counts = [_count(row) for _, row in chosen]
        if not any(counts):
            raise _TraceError("the selected rows hold no request")
    except _TraceError as error:
        raise InputError(f"{path}: {error}") from None
    return Trace(counts, (chosen[-1][0] - chosen[0][0]) / (len(chosen) - 1))


class _TraceError(Exception):
    """The trace is unfit. `read_trace` adds the file's name to the message."""


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _rows(lines: Sequence[str]) -> list[_Row]:
    """Return the rows under the header, skipping blanks, comments and repeated headers."""
    header = _find_header(lines)
    rows = []
    for number, line in enumerate(lines[header.line :], header.line + 1):
        cells = _cells(line, header.separator)
        if not any(cells) or cells[0].startswith("#") or cells == header.cells:
            continue
        is_short = len(cells) <= max(header.time_column, header.count_column)
        if is_short or any(cells[len(header.cells) :]):
            raise _TraceError(f"line {number}: {line[:80]!r} does not have the header's columns")
        row = _Row(number, cells[header.time_column], cells[header.count_column])
        if max(len(row.time), len(row.count)) > MAX_CELL_CHARS:
            raise _TraceError(f"line {number}: {line[:80]!r} is too long for a time and a count")
        rows.append(row)
    if not rows:
        raise _TraceError("there are no rows under the header")
    return rows


def _find_header(lines: Sequence[str]) -> _Header:
    for (number, line), separator in itertools.product(
        enumerate(lines[:MAX_TITLE_ROWS], 1), ",;\t| "
    ):
        cells = _cells(line, separator)
        names = [cell.lower().lstrip("# ") for cell in cells]
        times = [column for column, name in enumerate(names) if _TIME_COLUMN.fullmatch(name)]
        counts = [column for column, name in enumerate(names) if _COUNT_COLUMN.fullmatch(name)]
        # A title may well hold both words, but a header split on spaces holds nothing else.
        if times and counts and (separator != " " or len(names) == 2):
            if len(times) + len(counts) > 2:
                raise _TraceError(f"line {number}: keep one time column and one of requests")
            return _Header(number, separator, cells, times[0], counts[0])
    raise _TraceError("no header was found; it must name the columns `time` and `requests`")


def _count(row: _Row) -> float:
    text = row.count
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise _TraceError(
            f"line {row.line}: {text!r} may be thousands or a fraction; write it without grouping"
        )
    text = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", text).replace(",", ".")
    if not _NUMBER.fullmatch(text) or not 0 <= float(text) < math.inf:
        raise _TraceError(f"line {row.line}: {row.count[:40]!r} is not a count of requests")
    return float(text)


def _time_s(text: str, day_first: bool, may_be_compact: bool = True) -> float | None:
    """Parse a time into seconds, or return None if it is not one.

    A time without a zone is taken as UTC, where no hour is ever skipped or repeated.
    """
    if _NUMBER.fullmatch(text) and not (may_be_compact and _COMPACT_DATE.fullmatch(text)):
        value = float(text)
        while _MAX_TIME_S <= abs(value) < math.inf:
            value /= 1000
        return None if math.isinf(value) else value
    # Web servers log a time as 10/Jul/1995:00:00:00.
    text = re.sub(r"^\[?(\d+/[A-Za-z]+/\d{4}):([^]]*)]?$", r"\1 \2", text)
    with contextlib.suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        try:
            # Given digits alone, it would take the ninth for a separator.
            moment = datetime.fromisoformat(re.sub(r"^(\d{8})(?=\d)", r"\1T", text))
        except ValueError:
            # After a leading year, the month always comes first.
            if re.match(r"\d{4}", text):
                day_first = False
            moment = dates.parse(text, default=datetime(1970, 1, 1), dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _times_s(rows: Sequence[_Row]) -> list[float]:
    """Parse every row's time, putting the day first or second as keeps the rows closest."""
    # A count of seconds may pass for 2001010100 in one row, and hardly in all.
    is_compact = all(_COMPACT_DATE.fullmatch(row.time) for row in rows if row.time.isdecimal())
    readings = []
    for day_first in (False, True):
        times_s = []
        for row in rows:
            time_s = _time_s(row.time, day_first, is_compact)
            if time_s is None:
                raise _TraceError(
                    f"line {row.line}: {row.time[:40]!r} is not a time; write 1995-07-13T06:00:00"
                )
            times_s.append(time_s)
        readings.append(times_s)
    times_s = min(readings, key=lambda times_s: max(times_s) - min(times_s))
    span_s = max(times_s) - min(times_s)
    first = rows[0]
    if readings[0] != readings[1] and span_s >= _DAY_S * (len(rows) - 1) > 0:
        raise _TraceError(
            f"line {first.line}: {first.time!r} could have its day first or "
            "second; write 1995-07-13"
        )
    if _NUMBER.fullmatch(first.time):
        if 20_000 < times_s[0] < 80_000 and span_s < len(rows) - 1.5:
            raise _TraceError(
                f"line {first.line}: {first.time!r} may be a spreadsheet's day number; "
                "save it as a date"
            )
    elif min(times_s) >= 0 and max(times_s) < _DAY_S:
        return _past_midnight(times_s)
    return times_s


def _past_midnight(times_s: Sequence[float]) -> list[float]:
    """Unwrap times of day without a date, in which a step back of over half a day is a new day."""
    result = [times_s[0]]
    for before_s, time_s in itertools.pairwise(times_s):
        step_s = time_s - before_s
        result.append(result[-1] + step_s + (_DAY_S if step_s < -_DAY_S / 2 else 0))
    return result


def _bound_s(option: str, text: str) -> float:
    time_s = _time_s(text, day_first=False)
    if time_s is None or time_s != _time_s(text, day_first=True):
        raise InputError(f"{option} {text!r} is not a clear time; write 1995-07-13T06:00")
    return time_s


def _check_spacing(rows: Sequence[tuple[float, _Row]]) -> None:
    steps = [(later - earlier, row) for (earlier, _), (later, row) in itertools.pairwise(rows)]
    usual_s = statistics.median_low(step_s for step_s, _ in steps)
    for step_s, row in steps:
        if not step_s:
            raise _TraceError(f"line {row.line}: the time {row.time} appears twice")
        if abs(step_s - usual_s) > usual_s / 4 > 0:
            raise _TraceError(
                f"line {row.line}: {row.time} comes {step_s:g} s after the row before, and most "
                f"are {usual_s:g} s apart; give quiet times a row with 0, or narrow --from and --to"
            )
