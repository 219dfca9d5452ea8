"""Prints a table that compares the selectors with the best fixed technique."""

from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean

from loads import STEPS

from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES

SCHEDULES = (*TECHNIQUES, *SELECTORS)
# Dhandayuthapani's thesis compares its selectors with these two groups of techniques.
NON_ADAPTIVE = ("static", "fsc", "gss", "fac")
ADAPTIVE = ("af", "awf-b", "awf-c")

# This maps to the total seconds, by load and schedule.
Totals = Mapping[str, Mapping[str, float]]


def gain(seconds: Mapping[str, float], selector: str, group: Sequence[str]) -> float:
    """Return the share of the group's mean cost that the selector saves."""
    return 1 - seconds[selector] / fmean(seconds[name] for name in group)


def show(title: str, totals: Totals) -> None:
    """Print each selector's excess over the best technique on each load, and its gains."""
    print(
        f"\n| {title} | Best fixed | ms a step | " + " | ".join(f"`{name}`" for name in SELECTORS),
        "|",
    )
    print("|---" * (3 + len(SELECTORS)) + "|")
    means = {
        name: geometric_mean(seconds[name] for seconds in totals.values()) for name in SCHEDULES
    }
    for load, seconds in {**totals, "geometric mean": means}.items():
        best = min(TECHNIQUES, key=seconds.__getitem__)
        cells = " | ".join(f"{seconds[name] / seconds[best] - 1:+.1%}" for name in SELECTORS)
        print(f"| {load} | `{best}` | {1000 / STEPS * seconds[best]:.3g} | {cells} |")
    for label, group in {"non-adaptive": NON_ADAPTIVE, "adaptive": ADAPTIVE}.items():
        cells = " | ".join(f"{gain(means, name, group):.0%}" for name in SELECTORS)
        print(f"| gain over the {label} | | | {cells} |", flush=True)
