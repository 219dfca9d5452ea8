"""Lists the techniques by the names that users give them. docs/schedules.md has the formulas."""

from collections.abc import Callable
from functools import partial

from joulepace.pool.scheduling.techniques import _sizers
from joulepace.pool.scheduling.techniques.base import Technique

# Ours are compiled. One that is written in Python, as a user's is, can be listed too.
AnyTechnique = _sizers.Sizer | Technique

TECHNIQUES: dict[str, Callable[[], AnyTechnique]] = {
    "static": _sizers.Static,
    "ss": _sizers.Ss,
    "fsc": _sizers.Fsc,
    "mfsc": _sizers.Mfsc,
    "gss": _sizers.Gss,
    "tss": _sizers.Tss,
    "fac": _sizers.Fac,
    "fac2": _sizers.Fac2,
    "tfss": _sizers.Tfss,
    "tap": _sizers.Tap,
    "wf": _sizers.Wf,
    "awf": _sizers.Awf,
    "awf-b": partial(_sizers.AwfInCall, is_batched=True, counts_overhead=False),
    "awf-c": partial(_sizers.AwfInCall, is_batched=False, counts_overhead=False),
    "awf-d": partial(_sizers.AwfInCall, is_batched=True, counts_overhead=True),
    "awf-e": partial(_sizers.AwfInCall, is_batched=False, counts_overhead=True),
    "af": _sizers.Af,
    "maf": partial(_sizers.Af, counts_overhead=True),
    "fractiling": _sizers.Fractiling,
}
# `q-learning` and `sarsa` choose among these, as in Dhandayuthapani's thesis.
THESIS_TECHNIQUES = ("static", "fsc", "gss", "fac", "af", "awf-b", "awf-c")
