"""Finds the table in a trace file, and in it the columns of time and of requests."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.sim.trace_cells import Cell, TraceError, is_number, is_time

# No time or count is longer than this.
MAX_CELL_CHARS = 80
# The header is looked for this far down, past titles and comments.
MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t| "
_UNIT = r"([ _]?[(\[].*[)\]]|[ _](s|ms|min|h|utc))?"
_TIME_COLUMN = re.compile(rf"(time(.?stamp)?|date(.?time)?|epoch|period|seconds){_UNIT}")
_COUNT_COLUMN = re.compile(rf"(requests?(.?count)?|count|hits){_UNIT}")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean)\b.*", re.IGNORECASE)
_HISTORY_TIMES = ("ended_utc", "ended_unix_s")
_END = "\0"


class _Record(NamedTuple):
    """This is one row of the file, which a quoted line break can spread over several lines."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class _Layout(NamedTuple):
    """A layout says where the table starts, and how to read it."""

    separator: str
    # Without a header, this has no names and lies on the line before the first row.
    header: _Record
    time_column: int
    count_column: int


@dataclass(frozen=True)
class Table:
    """A table has the rows of data of a trace file, without titles, units and totals."""

    separator: str
    # These are in lower case.
    names: Sequence[str]
    time_column: int
    count_column: int
    # This is the time column's name, with what a row of units says of it.
    time_title: str
    records: Sequence[_Record]

    @property
    def is_named(self) -> bool:
        """Return whether the header says which columns are the time and the requests."""
        time, count = self.names[self.time_column], self.names[self.count_column]
        return bool(_TIME_COLUMN.fullmatch(time) and _COUNT_COLUMN.fullmatch(count))

    def column(self, index: int) -> list[Cell]:
        """Return one column's cells."""
        cells = [Cell(record.line, record.cell(index)) for record in self.records]
        for cell in cells:
            if len(cell.text) > MAX_CELL_CHARS:
                raise cell.error("is too long for a time or a count")
        return cells


def read_table(text: str) -> Table:
    """Return the table in a file's text."""
    lines = [line.strip(" ") + "\n" for line in text.split("\n")]
    layout = _named_layout(lines) or _layout_by_content(lines)
    separator, header, time_column, count_column = layout
    start = header.line - 1 if any(header.cells) else header.line
    records = [
        record
        for record in _records(lines, separator, start)
        if _is_data(record) and record.cells != header.cells
    ]
    time_title = header.cell(time_column)
    if records and _is_remark(records[0], layout):
        time_title += f" {records.pop(0).cell(time_column)}"
    while records and _is_remark(records[-1], layout):
        records.pop()
    records = [record for record in records if not _is_summary(record, time_column)]
    if not records:
        raise TraceError("there are no rows under the header")
    for record in records:
        _check_width(record, layout)
    return Table(separator, _names(header), time_column, count_column, time_title, records)


def _records(lines: Sequence[str], separator: str, start: int) -> Iterator[_Record]:
    """Yield the rows from the line with the index `start` on."""
    rest = itertools.chain(itertools.islice(lines, start, None), [_END])
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    while True:
        line = start + reader.line_num + 1
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        if cells == [_END]:
            return
        if cells is None or start + reader.line_num > len(lines):
            raise TraceError(f"line {line}: a quotation mark is never closed; close or remove it")
        yield _Record(line, [cell.strip() for cell in cells])


def _top_records(lines: Sequence[str], separator: str) -> Iterator[_Record]:
    """Yield the row that would start on each of the first lines, whatever those before hold."""
    top = lines[: 2 * MAX_TITLE_ROWS]
    for start in range(min(len(top), MAX_TITLE_ROWS)):
        try:
            yield next(_records(top, separator, start))
        except TraceError:
            continue


def _names(header: _Record) -> list[str]:
    return [" ".join(cell.lower().lstrip("# ").split()) for cell in header.cells]


def _named(header: _Record, pattern: re.Pattern[str]) -> list[int]:
    return [column for column, name in enumerate(_names(header)) if pattern.fullmatch(name)]


def _named_layout(lines: Sequence[str]) -> _Layout | None:
    """Look for a header that names both columns."""
    rows = [(row, separator) for separator in _SEPARATORS for row in _top_records(lines, separator)]
    for header, separator in sorted(rows, key=lambda pair: pair[0].line):
        names = _names(header)
        times = _named(header, _TIME_COLUMN)
        counts = _named(header, _COUNT_COLUMN)
        # `history` gives each time twice, and a spreadsheet is less likely to round the text.
        times = times or [names.index(name) for name in _HISTORY_TIMES if name in names][:1]
        # A title may well hold both words, but a header split on spaces holds nothing else.
        if times and counts and (separator != " " or len(names) == 2):
            time_column = _only(header, times, "time")
            return _Layout(separator, header, time_column, _only(header, counts, "requests"))
    return None


def _layout_by_content(lines: Sequence[str]) -> _Layout:
    """Look for two rows alike that have a time and a number, and for a header above them."""
    for separator in _SEPARATORS:
        rows = [row for row in _top_records(lines, separator) if _is_data(row)]
        for index, (first, second) in enumerate(itertools.pairwise(rows)):
            if (
                len(first.cells) == len(second.cells)
                and _has_figures(first)
                and _has_figures(second)
            ):
                # A row of units may lie between the header and the figures.
                above = [row for row in rows[:index][-2:] if _fits_above(row, first)]
                header = above[0] if above else _Record(first.line - 1, [""] * len(first.cells))
                return _Layout(separator, header, *_columns_by_content(header, first))
    raise TraceError(
        "no header was found, nor rows with a time and a count; "
        "give a table with the columns `time` and `requests`"
    )


def _has_figures(row: _Record) -> bool:
    short = [cell for cell in row.cells if len(cell) <= MAX_CELL_CHARS]
    return any(map(is_number, short)) and len([cell for cell in short if is_time(cell)]) > 1


def _fits_above(row: _Record, first: _Record) -> bool:
    """Return whether a row names the columns of `first`, of which the time may have no name."""
    filled = [column for column, cell in enumerate(first.cells) if cell]
    return len(row.cells) == len(first.cells) and all(row.cells[column] for column in filled[1:])


def _columns_by_content(header: _Record, first: _Record) -> tuple[int, int]:
    cells = [cell[: MAX_CELL_CHARS + 1] for cell in first.cells]
    numeric = [column for column, cell in enumerate(cells) if is_number(cell)]
    dated = [column for column, cell in enumerate(cells) if is_time(cell) and column not in numeric]
    counts = _named(header, _COUNT_COLUMN)
    undecided = [column for column in numeric if column not in counts]
    times = _named(header, _TIME_COLUMN) or dated or undecided[:1]
    time_column = _only(header, times, "time")
    counts = counts or [column for column in numeric if column != time_column]
    return time_column, _only(header, counts, "requests")


def _only(header: _Record, columns: Sequence[int], name: str) -> int:
    """Return the one column that can be `name`."""
    if len(columns) == 1:
        return columns[0]
    where = f"line {max(header.line, 1)}"
    if not columns:
        raise TraceError(f"{where}: no column holds the {name}; name one `{name}`")
    listed = ", ".join(repr(header.cell(column)[:40] or column + 1) for column in columns[:6])
    raise TraceError(
        f"{where}: the columns {listed} could each hold the {name}; keep one, and name it `{name}`"
    )


def _is_data(record: _Record) -> bool:
    return any(record.cells) and not record.cells[0].startswith("#")


def _is_remark(record: _Record, layout: _Layout) -> bool:
    """Return whether a row has neither a time nor a count, as with units or a footnote."""
    time = record.cell(layout.time_column)[:MAX_CELL_CHARS]
    return not (time[:1].isdigit() or is_time(time) or is_number(record.cell(layout.count_column)))


def _is_summary(record: _Record, time_column: int) -> bool:
    return bool(_SUMMARY.fullmatch(record.cell(time_column) or record.cells[0]))


def _check_width(record: _Record, layout: _Layout) -> None:
    is_short = len(record.cells) <= max(layout.time_column, layout.count_column)
    if not (is_short or any(record.cells[len(layout.header.cells) :])):
        return
    count = ",".join(record.cells[layout.count_column :][:2])
    if layout.separator == "," and re.fullmatch(r"\d{1,3},\d{3}", count):
        raise Cell(record.line, count).error(
            "may be one count with a comma for thousands, or two cells; write it without the comma"
        )
    row = layout.separator.join(record.cells)
    raise TraceError(f"line {record.line}: {row[:80]!r} does not have the header's columns")
