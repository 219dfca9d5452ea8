"""Lists the techniques by the names that users give them. docs/schedules.md has the formulas."""

from collections.abc import Callable

from joulepace.pool.scheduling.techniques import adaptive, nonadaptive, statistical, weighted
from joulepace.pool.scheduling.techniques.base import Technique

TECHNIQUES: dict[str, Callable[[], Technique]] = {
    "static": nonadaptive.Static,
    "ss": nonadaptive.Ss,
    "fsc": statistical.Fsc,
    "mfsc": nonadaptive.Mfsc,
    "gss": nonadaptive.Gss,
    "tss": nonadaptive.Tss,
    "fac": statistical.Fac,
    "fac2": weighted.Fac2,
    "tfss": nonadaptive.Tfss,
    "tap": statistical.Tap,
    "wf": weighted.Wf,
    "awf": weighted.Awf,
    "awf-b": weighted.AwfB,
    "awf-c": weighted.AwfC,
    "awf-d": weighted.AwfD,
    "awf-e": weighted.AwfE,
    "af": adaptive.Af,
    "maf": adaptive.Maf,
    "fractiling": nonadaptive.Fractiling,
}
# `q-learning` and `sarsa` choose among these, as in Dhandayuthapani's thesis.
THESIS_TECHNIQUES = ("static", "fsc", "gss", "fac", "af", "awf-b", "awf-c")
