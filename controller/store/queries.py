"""Averages the stored intervals into as many points as the status page can plot."""

import math
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from joulepace.controller.store.connections import read_state

SPANS_S = (300, 3600, 86_400, 7 * 86_400)
MAX_POINTS = 400
MAX_ROWS = 200_000

# The span ends at the last interval that was stored, so that a stopped service still has a plot.
# The limit on the rows avoids a scan of the whole table.
_RECENT = """
WITH newest AS (SELECT * FROM intervals WHERE service = :service ORDER BY id DESC LIMIT :rows),
recent AS (SELECT * FROM newest WHERE ended_unix_s BETWEEN :end_s - :span_s AND :end_s)
"""
# A point has its worst latency too, or a miss would vanish in the mean. Its basis is "modelled" if
# that of any interval is, since that word sorts last.
_POINTS = f"""{_RECENT}
SELECT min(ended_unix_s - duration_s) AS from_s, max(ended_unix_s) AS to_s, count(*) AS intervals,
    avg(latency_ms) AS latency_ms, max(latency_ms) AS worst_ms, avg(target_ms) AS target_ms,
    sum(latency_ms > target_ms) AS missed, avg(load) AS load,
    avg(asked_khz) / 1000 AS asked_mhz, avg(ran_khz) / 1000 AS ran_mhz,
    avg(power_w) AS power_w, max(basis) AS basis
FROM recent GROUP BY CAST(ended_unix_s / :width_s AS INTEGER) ORDER BY to_s
"""


def read_series(
    path: Path, intervals_s: Mapping[str, float], span_s: float
) -> dict[str, list[dict[str, Any]]]:
    """Return the points of the last `span_s` for each service, the oldest first.

    `intervals_s` names the services, and gives the length of each one's control interval.
    """
    with read_state(path) as database:
        database.row_factory = sqlite3.Row
        return {
            service: _points(database, service, interval_s, span_s)
            for service, interval_s in intervals_s.items()
        }


def _points(
    database: sqlite3.Connection, service: str, interval_s: float, span_s: float
) -> list[dict[str, Any]]:
    sql = "SELECT ended_unix_s FROM intervals WHERE service = ? ORDER BY id DESC LIMIT 1"
    newest = database.execute(sql, (service,)).fetchone()
    if newest is None:
        return []
    (end_s,) = newest
    # An interval can be cut short, so the span may hold twice the usual number.
    rows = min(2 * math.ceil(span_s / interval_s) + MAX_POINTS, MAX_ROWS)
    values = {"service": service, "rows": rows, "end_s": end_s, "span_s": span_s}
    sql = f"{_RECENT} SELECT min(ended_unix_s) FROM recent"
    (start_s,) = database.execute(sql, values).fetchone()
    # The width is a power of two, so that the points stay where they are from one look to the next.
    values["width_s"] = 2.0 ** math.ceil(math.log2(max(end_s - start_s, 1) / MAX_POINTS))
    return [_rounded(row) for row in database.execute(_POINTS, values)]


def _rounded(row: sqlite3.Row) -> dict[str, Any]:
    return {
        column: round(value, 3) if isinstance(value, float) else value
        for column, value in dict(row).items()
    }
