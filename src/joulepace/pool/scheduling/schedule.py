"""A schedule as users write it: a name, then any parameters, as in "sarsa alpha=0.2 gamma=0.5"."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from joulepace.common.errors import InputError
from joulepace.common.schema import OneOf, Rule, Share, between, check, suggest
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.pool.scheduling.techniques.base import Technique
from joulepace.pool.scheduling.techniques.profiled import Fac, Fsc, Profile, Tap
from joulepace.pool.scheduling.techniques.weighted import Wf

Scale = Annotated[float, between(1e-30, 1e30)]
Cost = Annotated[float, between(0, 1e30)]
PerWorker = tuple[Scale, ...]

_LEARNING = {
    "alpha": Annotated[float, Rule("above 0 and at most 1", lambda value: 0 < value <= 1)],
    "gamma": Annotated[float, Rule("0 or more, and below 1", lambda value: 0 <= value < 1)],
    "epsilon": Share,
}
_PARAMETERS: dict[str, Mapping[str, Any]] = {
    "q-learning": _LEARNING,
    "sarsa": _LEARNING,
    "fsc": {"h": Cost, "sigma": Cost},
    "fac": {"mu": Scale, "sigma": Cost},
    "tap": {"mu": Scale, "sigma": Cost, "alpha": Cost},
    "wf": {"weights": PerWorker},
}
# A profile is given whole, or else measured.
PROFILES = {"fsc": ("h", "sigma"), "fac": ("mu", "sigma"), "tap": ("mu", "sigma")}


@dataclass(frozen=True)
class Schedule:
    name: str
    parameters: Mapping[str, Any]

    @classmethod
    def parse(cls, text: object) -> "Schedule":
        if not isinstance(text, str):
            raise InputError(
                f"schedule: {text!r} is not valid; it must be a name, or an instance of your own "
                "subclass of joulepace.Technique or joulepace.Selector"
            )
        tidy = re.sub(r"\s*=\s*", "=", text)
        first, *words = re.split(r"[\s,]+(?=[^\s,=]+=)", tidy.strip())
        name = check("schedule", Annotated[str, OneOf((*SELECTORS, *TECHNIQUES))], first)
        given = read_parameters(words, _PARAMETERS.get(name, {}), f"schedule: {name}")
        profile = PROFILES.get(name, ())
        if 0 < sum(key in given for key in profile) < len(profile):
            raise InputError(f"schedule: give {name} both {' and '.join(profile)}, or neither")
        return cls(name, given)

    def technique(self) -> Technique:
        name, given = self.name, self.parameters
        figures = {key: given[key] for key in PROFILES.get(name, ()) if key in given}
        profile = Profile(**figures) if figures else None
        if name == "tap":
            return Tap(profile, given.get("alpha", 1.0))
        if name in ("fsc", "fac"):
            return Fsc(profile) if name == "fsc" else Fac(profile)
        return Wf(given.get("weights")) if name == "wf" else TECHNIQUES[name]()


def read_parameters(words: Iterable[str], hints: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Each word is KEY=VALUE."""
    given = {}
    for word in words:
        key, _, text = word.lower().partition("=")
        if key not in hints:
            keys = f"the keys are {', '.join(hints)}" if hints else "it takes no parameters"
            raise InputError(f"{where} {key}: unknown{suggest(key, hints)}; {keys}")
        is_list = hints[key] == PerWorker
        try:
            value = (
                [float(each) for each in text.strip("[]").split(",")] if is_list else float(text)
            )
        except ValueError:
            wanted = "numbers with commas between" if is_list else "a number"
            raise InputError(f"{where} {key}: {text!r} is not valid; it must be {wanted}") from None
        given[key] = check(f"{where} {key}", hints[key], value)
    return given
