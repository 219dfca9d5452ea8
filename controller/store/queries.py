"""Stored intervals, thinned out to what a plot can show."""

import math
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from joulepace.controller.store.database import read_state

SPANS_S = (300, 3600, 86_400, 7 * 86_400)
MAX_POINTS = 400
MAX_ROWS = 200_000

# The span ends at the last interval that was stored, so that a service at rest still has a plot.
# The count spares a walk along the whole table.
_RECENT = """
WITH newest AS (SELECT * FROM intervals WHERE service = :service ORDER BY id DESC LIMIT :rows),
recent AS (SELECT * FROM newest WHERE ended_unix_s BETWEEN :end_s - :span_s AND :end_s)
"""
# The worst latency goes along, or a miss would vanish in a mean. "modelled" sorts last, and wins.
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
    """The points of each service in `intervals_s`, the oldest first."""
    with read_state(path) as database:
        database.row_factory = sqlite3.Row
        return {name: _points(database, name, each, span_s) for name, each in intervals_s.items()}


def _points(
    database: sqlite3.Connection, service: str, interval_s: float, span_s: float
) -> list[dict[str, Any]]:
    sql = "SELECT ended_unix_s FROM intervals WHERE service = ? ORDER BY id DESC LIMIT 1"
    if not (last := database.execute(sql, (service,)).fetchone()):
        return []
    # Twice as many, since an interval can be cut short.
    rows = min(2 * math.ceil(span_s / interval_s) + MAX_POINTS, MAX_ROWS)
    values = {"service": service, "rows": rows, "end_s": last[0], "span_s": span_s}
    first = database.execute(f"{_RECENT} SELECT min(ended_unix_s) FROM recent", values).fetchone()
    # A power of two, so that the points stay where they are from one look to the next.
    values["width_s"] = 2.0 ** math.ceil(math.log2(max(last[0] - first[0], 1) / MAX_POINTS))
    return [
        {
            key: round(value, 3) if type(value) is float else value
            for key, value in dict(row).items()
        }
        for row in database.execute(_POINTS, values)
    ]
