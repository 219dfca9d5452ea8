"""Runs every driver, and settles which rails make up the board, so that none counts twice."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from joulepace.hal.rails import FoundSensors, Rail
from joulepace.hal.sensors import ina2xx, ina3221, pmic, rapl, smartpower_meter
from joulepace.hal.spec import BoardSpec
from joulepace.hal.sysfs import Problem

# The order is from the supply inwards. Each may include the later ones, so only the first counts.
DRIVERS: tuple[Callable[[Path, BoardSpec], FoundSensors], ...] = (
    smartpower_meter.find,
    ina3221.find,
    ina2xx.find,
    pmic.find,
    rapl.find,
)


def find_sensors(root: Path, spec: BoardSpec, *, own_sensors: bool = True) -> FoundSensors:
    """Run the drivers, or only the meters' if `own_sensors` is false, and combine their rails."""
    combined = FoundSensors()
    is_covered = spec.metered_by is not None
    for find in DRIVERS if own_sensors else (smartpower_meter.find,):
        found = find(root, spec)
        combined.rails += [
            replace(rail, counted=False) if is_covered else rail for rail in found.rails
        ]
        combined.feeds += found.feeds
        # Advice about the total is moot once something else has settled it.
        if not (found.rails and (is_covered or spec.total is not None)):
            combined.problems += found.problems
        if any(rail.counted for rail in found.rails):
            is_covered = True
    combined.rails = _with_unique_names(combined.rails)
    if spec.total is not None and spec.metered_by is None:
        _count_only(spec.total, combined)
    return combined


def _with_unique_names(rails: Sequence[Rail]) -> list[Rail]:
    seen: Counter[str] = Counter()
    unique = []
    for rail in rails:
        seen[rail.name] += 1
        repeat = seen[rail.name]
        unique.append(replace(rail, name=f"{rail.name[:60]}.{repeat}") if repeat > 1 else rail)
    return unique


def _count_only(total: Sequence[str], found: FoundSensors) -> None:
    """Count just the rails that the board file's `total` names, or none if one is missing."""
    ours = [rail.name for rail in found.rails if rail.node is None]
    missing = [name for name in total if name not in ours]
    if missing:
        found.problems.append(
            Problem(
                f"`total` in the board file names {', '.join(missing)}, which is not here",
                f"name rails that are: {', '.join(ours) or 'there is none'}",
            )
        )
    found.rails = [
        replace(rail, counted=rail.name in total and not missing) for rail in found.rails
    ]
