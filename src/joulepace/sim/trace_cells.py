"""Turns the cells of a trace file into times and counts, however they are spelled."""

import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser as dates

# No count is larger, and much larger ones would overflow when the load is scaled.
MAX_COUNT = 1e18
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d++)?", re.IGNORECASE | re.ASCII)
_GROUPED = {
    ",": re.compile(r"\+?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?"),
    ".": re.compile(r"\+?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_GROUPED_OR_FRACTION = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")
# No trace in seconds reaches this. One that does counts thousandths, millionths or billionths.
_MAX_TIME_S = 1e11
_DAY_S = 86_400
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d[0-5]\d([0-5]\d)?)?")
_UNITS_S = {
    "ms|millis(econds?)?": 0.001,
    "s|secs?|seconds?": 1.0,
    "mins?|minutes?": 60.0,
    "h|hours?": 3600.0,
    "days?": float(_DAY_S),
}
# Spreadsheets number the days, and this is the first of 1970.
_EPOCH_SERIAL = 25_569


class TraceError(Exception):
    """The trace is unfit. `read_trace` adds the file's name to the message."""


class Cell(NamedTuple):
    """This is the text of one cell, with the line on which its row starts."""

    line: int
    text: str

    def error(self, problem: str) -> TraceError:
        """Return an error that gives the line and the text, and goes on with `problem`."""
        return TraceError(f"line {self.line}: {self.text[:40]!r} {problem}")


def is_number(text: str) -> bool:
    """Return whether the text is a number under some way of grouping digits."""
    return bool(_NUMBER.fullmatch(re.sub(r"[.,]", "", _without_spaces(text))))


def is_time(text: str) -> bool:
    """Return whether the text is a date, a time of day or a number."""
    return bool(re.search(r"\d", text)) and (is_number(text) or time_s(text) is not None)


def _without_spaces(text: str) -> str:
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", text)


def counts_of(cells: Sequence[Cell], separator: str) -> list[float]:
    """Parse a column of counts, from a file whose columns are divided by `separator`."""
    cells = [Cell(cell.line, _without_spaces(cell.text)) for cell in cells]
    grouping = [mark for mark in ",." if _groups_thousands(cells, mark, separator)]
    counts = []
    for line, text in cells:
        for mark in grouping:
            if _GROUPED[mark].fullmatch(text):
                text = text.replace(mark, "")
        counts.append(number(Cell(line, text), "a count of requests"))
    return counts


def number(cell: Cell, what: str) -> float:
    """Parse a number from 0 up, with a decimal point or comma. Errors call it `what`."""
    if not cell.text:
        raise TraceError(
            f"line {cell.line}: the cell for {what} is empty, which may mean 0 or unknown; "
            "fill it in, or narrow --from and --to"
        )
    text = cell.text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or float(text) < 0:
        raise cell.error(f"is not {what}; write a number from 0 up")
    if float(text) > MAX_COUNT:
        raise cell.error(f"is too large for {what}; the limit is {MAX_COUNT:g}")
    return float(text)


def _groups_thousands(cells: Sequence[Cell], mark: str, separator: str) -> bool:
    """Return whether `mark` groups digits in a column, judging 1,500 by the cells around it."""
    marked = [cell for cell in cells if mark in cell.text]
    unclear = [cell for cell in marked if _GROUPED_OR_FRACTION.fullmatch(cell.text)]
    clear = [cell for cell in marked if not _GROUPED_OR_FRACTION.fullmatch(cell.text)]
    if clear or not unclear:
        return any(_GROUPED[mark].fullmatch(cell.text) for cell in clear)
    # Where the comma is the decimal mark, spreadsheets separate columns by semicolons.
    is_decimal_mark = (mark == ",") == (separator == ";")
    if all(cell.text == "0" or mark in cell.text for cell in cells):
        # Either reading gives the same load, since that is scaled to its peak.
        return not is_decimal_mark
    if is_decimal_mark or any(re.match(r"\d{4}", cell.text) for cell in cells):
        raise unclear[0].error("may be thousands or a fraction; write it without grouping")
    return True


def time_s(text: str, day_first: bool = False, may_be_compact: bool = True) -> float | None:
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


def times_s(cells: Sequence[Cell], title: str) -> list[float]:
    """Parse a column of times. `title` is its name and any unit, which plain numbers need."""
    # A count of seconds may pass for 2001010100 in one row, and hardly in all.
    is_compact = all(_COMPACT_DATE.fullmatch(cell.text) for cell in cells if cell.text.isdecimal())
    plain = [Cell(cell.line, cell.text.replace(",", ".")) for cell in cells]
    if all(_NUMBER.fullmatch(cell.text) for cell in plain):
        if all(_COMPACT_DATE.fullmatch(cell.text) for cell in cells):
            return _parsed(cells, day_first=False, is_compact=True)
        return _counted_times_s(plain, title.lower())
    readings = [_parsed(cells, day_first, is_compact) for day_first in (False, True)]
    # The day comes first or second as keeps the rows closest.
    times = min(readings, key=lambda times: max(times) - min(times))
    if readings[0] != readings[1] and max(times) - min(times) >= _DAY_S * (len(cells) - 1) > 0:
        raise cells[0].error("could have its day first or second; write 1995-07-13")
    if min(times) >= 0 and max(times) < _DAY_S:
        return _past_midnight(times)
    return times


def _parsed(cells: Sequence[Cell], day_first: bool, is_compact: bool) -> list[float]:
    times = []
    for cell in cells:
        if not cell.text:
            raise TraceError(f"line {cell.line}: the time is empty; fill it in, or delete the row")
        parsed_s = time_s(cell.text, day_first, is_compact)
        if parsed_s is None:
            raise cell.error("is not a time; write 1995-07-13T06:00:00")
        times.append(parsed_s)
    return times


def _counted_times_s(cells: Sequence[Cell], title: str) -> list[float]:
    """Parse times that are plain numbers: seconds, the title's unit, or a spreadsheet's days."""
    times = _parsed(cells, day_first=False, is_compact=False)
    words = re.findall(r"[a-z]+", title)
    units_s = [
        unit_s for word in words for names, unit_s in _UNITS_S.items() if re.fullmatch(names, word)
    ]
    # Numbers this large count from 1970, and show their unit by their size.
    if units_s and max(times) < 1e8:
        return [time * units_s[-1] for time in times]
    if len(times) > 1 and 20_000 < min(times) <= max(times) < 80_000:
        step = (max(times) - min(times)) / (len(times) - 1)
        # No trace has steps of under a tenth of a second.
        if step < 0.09 or ("date" in words and step <= 1):
            return [round((time - _EPOCH_SERIAL) * _DAY_S) for time in times]
        if step < 0.99:
            raise cells[0].error(
                "may be seconds or a spreadsheet's day number; name the column `seconds` or `date`"
            )
    return times


def _past_midnight(times: Sequence[float]) -> list[float]:
    """Unwrap times of day without a date, in which a step back of over half a day is a new day."""
    result = [times[0]]
    for before_s, after_s in itertools.pairwise(times):
        step_s = after_s - before_s
        result.append(result[-1] + step_s + (_DAY_S if step_s < -_DAY_S / 2 else 0))
    return result
