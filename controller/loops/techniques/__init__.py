"""The table of techniques. docs/loops.md gives their formulas."""

from collections.abc import Callable

from joulepace.controller.loops.techniques.adaptive import Af, AwfB, AwfC
from joulepace.controller.loops.techniques.base import Technique
from joulepace.controller.loops.techniques.plain import Gss, Static
from joulepace.controller.loops.techniques.profiled import Fac, Fsc

TECHNIQUES: dict[str, Callable[[], Technique]] = {
    "static": Static,
    "fsc": Fsc,
    "gss": Gss,
    "fac": Fac,
    "af": Af,
    "awf-b": AwfB,
    "awf-c": AwfC,
}
