"""The table of techniques. docs/schedules.md gives their formulas."""

from collections.abc import Callable

from joulepace.pool.scheduling.techniques import adaptive, profiled, weighted
from joulepace.pool.scheduling.techniques import nonadaptive as plain
from joulepace.pool.scheduling.techniques.base import Technique

TECHNIQUES: dict[str, Callable[[], Technique]] = {
    "static": plain.Static,
    "ss": plain.Ss,
    "fsc": profiled.Fsc,
    "mfsc": plain.Mfsc,
    "gss": plain.Gss,
    "tss": plain.Tss,
    "fac": profiled.Fac,
    "fac2": weighted.Fac2,
    "tfss": plain.Tfss,
    "tap": profiled.Tap,
    "wf": weighted.Wf,
    "awf": weighted.Awf,
    "awf-b": weighted.AwfB,
    "awf-c": weighted.AwfC,
    "awf-d": weighted.AwfD,
    "awf-e": weighted.AwfE,
    "af": adaptive.Af,
    "maf": adaptive.Maf,
    "fractiling": plain.Fractiling,
}
# What the selectors of Dhandayuthapani's thesis choose from.
THESIS_TECHNIQUES = ("static", "fsc", "gss", "fac", "af", "awf-b", "awf-c")
