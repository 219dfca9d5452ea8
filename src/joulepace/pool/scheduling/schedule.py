"""Parses a schedule, which is a name and any parameters, as in "sarsa alpha=0.2 gamma=0.5"."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from joulepace.common.errors import InputError
from joulepace.common.schema import OneOf, Rule, Share, between, check, suggest
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES, AnyTechnique
from joulepace.pool.scheduling.techniques._sizers import Fac, Fsc, Tap, Wf
from joulepace.pool.scheduling.techniques.base import TimeStatistics

PositiveParameter = Annotated[float, between(1e-30, 1e30)]
NonNegativeParameter = Annotated[float, between(0, 1e30)]
PerWorkerParameter = tuple[PositiveParameter, ...]

_LEARNING = {
    "alpha": Annotated[float, Rule("above 0 and at most 1", lambda value: 0 < value <= 1)],
    "gamma": Annotated[float, Rule("0 or more, and below 1", lambda value: 0 <= value < 1)],
    "epsilon": Share,
}
_PARAMETERS: dict[str, Mapping[str, Any]] = {
    "q-learning": _LEARNING,
    "sarsa": _LEARNING,
    "fsc": {"h": NonNegativeParameter, "sigma": NonNegativeParameter},
    "fac": {"mu": PositiveParameter, "sigma": NonNegativeParameter},
    "tap": {"mu": PositiveParameter, "sigma": NonNegativeParameter, "alpha": NonNegativeParameter},
    "wf": {"weights": PerWorkerParameter},
}
# These techniques need `TimeStatistics`. The user gives all of a technique's keys, or none.
STATISTICS_KEYS = {"fsc": ("h", "sigma"), "fac": ("mu", "sigma"), "tap": ("mu", "sigma")}


@dataclass(frozen=True)
class Schedule:
    """Holds the name of a technique or a selector, with the parameters that the user gave it."""

    name: str
    parameters: Mapping[str, Any]

    @classmethod
    def parse(cls, text: object) -> "Schedule":
        """Read a user's `schedule` argument, or raise `InputError`."""
        if not isinstance(text, str):
            raise InputError(
                f"schedule: {text!r} is not valid; it must be a name, or an instance of your own "
                "subclass of joulepace.Technique or joulepace.Selector"
            )
        normalised = re.sub(r"\s*=\s*", "=", text)
        first, *words = re.split(r"[\s,]+(?=[^\s,=]+=)", normalised.strip())
        name = check("schedule", Annotated[str, OneOf((*SELECTORS, *TECHNIQUES))], first)
        given = read_parameters(words, _PARAMETERS.get(name, {}), f"schedule: {name}")
        keys = STATISTICS_KEYS.get(name, ())
        if any(key in given for key in keys) and not all(key in given for key in keys):
            raise InputError(f"schedule: give {name} both {' and '.join(keys)}, or neither")
        return cls(name, given)

    def technique(self) -> AnyTechnique:
        """Make a new instance of the technique that the schedule names."""
        given = self.parameters
        figures = {key: given[key] for key in STATISTICS_KEYS.get(self.name, ()) if key in given}
        times = TimeStatistics(**figures) if figures else None
        match self.name:
            case "fsc":
                return Fsc(times)
            case "fac":
                return Fac(times)
            case "tap":
                return Tap(times, given.get("alpha", 1.0))
            case "wf":
                return Wf(given.get("weights"))
        return TECHNIQUES[self.name]()


def read_parameters(words: Iterable[str], hints: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Parse words of the form KEY=VALUE, and check each value against its key's type in `hints`.

    The message of an `InputError` begins with `where`.
    """
    given = {}
    for word in words:
        key, _, text = word.lower().partition("=")
        if key not in hints:
            keys = f"the keys are {', '.join(hints)}" if hints else "it takes no parameters"
            raise InputError(f"{where} {key}: unknown{suggest(key, hints)}; {keys}")
        is_list = hints[key] == PerWorkerParameter
        try:
            value = (
                [float(item) for item in text.strip("[]").split(",")] if is_list else float(text)
            )
        except ValueError:
            wanted = "numbers with commas between" if is_list else "a number"
            raise InputError(f"{where} {key}: {text!r} is not valid; it must be {wanted}") from None
        given[key] = check(f"{where} {key}", hints[key], value)
    return given
