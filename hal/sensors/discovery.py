"""Runs every driver, and settles which rails make up the board, so that none counts twice."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from joulepace.hal.rails import Found, Rail
from joulepace.hal.sensors import ina2xx, ina3221, pmic, rapl
from joulepace.hal.sensors import smartpower_meter as meter
from joulepace.hal.spec import BoardSpec
from joulepace.hal.sysfs import Problem

# From the supply inwards. Each may include those after it, so only the first one present counts.
DRIVERS: tuple[Callable[[Path, BoardSpec], Found], ...] = (
    meter.find,
    ina3221.find,
    ina2xx.find,
    pmic.find,
    rapl.find,
)


def survey(root: Path, spec: BoardSpec, *, own_sensors: bool = True) -> Found:
    whole = Found()
    is_covered = spec.metered_by is not None
    for find in DRIVERS if own_sensors else (meter.find,):
        found = find(root, spec)
        whole.rails += [
            replace(each, counted=False) if is_covered else each for each in found.rails
        ]
        whole.feeds += found.feeds
        # Advice about the total is moot once something else has settled it.
        if not (found.rails and (is_covered or spec.total is not None)):
            whole.problems += found.problems
        is_covered |= any(each.counted for each in found.rails)
    whole.rails = _with_unique_names(whole.rails)
    if spec.total is not None and spec.metered_by is None:
        _count_only(spec.total, whole)
    return whole


def _with_unique_names(rails: Sequence[Rail]) -> list[Rail]:
    seen: Counter[str] = Counter()
    unique = []
    for rail in rails:
        seen[rail.name] += 1
        repeat = seen[rail.name]
        unique.append(replace(rail, name=f"{rail.name[:60]}.{repeat}") if repeat > 1 else rail)
    return unique


def _count_only(total: Sequence[str], found: Found) -> None:
    ours = [rail.name for rail in found.rails if rail.node is None]
    if missing := [name for name in total if name not in ours]:
        found.problems.append(
            Problem(
                f"`total` in the board file names {', '.join(missing)}, which is not here",
                f"name rails that are: {', '.join(ours) or 'there is none'}",
            )
        )
    found.rails = [
        replace(each, counted=each.name in total and not missing) for each in found.rails
    ]
