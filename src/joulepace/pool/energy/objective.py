"""What a pool is asked to spend the least of."""

from typing import Literal, NamedTuple, cast, get_args

from joulepace.common.errors import InputError
from joulepace.common.schema import Positive, check, suggest

ObjectiveName = Literal["time", "energy", "edp", "deadline"]
OBJECTIVES: tuple[str, ...] = get_args(ObjectiveName)


class Objective(NamedTuple):
    objective: ObjectiveName = "time"
    deadline_s: float | None = None

    @classmethod
    def checked(
        cls,
        objective: object,
        deadline_s: object,
        names: tuple[str, str] = ("objective", "deadline_s"),
    ) -> "Objective":
        """`names` are those under which the user gave the two."""
        seconds = check(names[1], Positive | None, deadline_s)
        if objective is None:
            return cls("deadline", seconds) if seconds else cls()
        name = str(objective).lower()
        if name not in OBJECTIVES:
            raise InputError(
                f"{names[0]}: {objective!r} is not valid{suggest(name, OBJECTIVES)}; "
                f"it must be one of {', '.join(OBJECTIVES)}"
            )
        if name == "deadline" and not seconds:
            raise InputError(f"the objective deadline needs {names[1]}, in seconds for each step")
        if seconds and name in ("time", "edp"):
            raise InputError(
                f"{names[1]} does not go with the objective {name}, "
                f"since a deadline is met on the least energy; leave {names[0]} out"
            )
        return cls("deadline", seconds) if seconds else cls(cast(ObjectiveName, name))

    @property
    def steers(self) -> bool:
        return self.objective != "time"
