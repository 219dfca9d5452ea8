"""Checks and holds a pool's objective, which is the quantity that the pool minimises."""

from dataclasses import dataclass
from typing import Any, Literal, cast, get_args

from joulepace.common.errors import InputError
from joulepace.common.schema import Positive, check, suggest

ObjectiveName = Literal["time", "energy", "edp", "deadline"]
OBJECTIVES: tuple[str, ...] = get_args(ObjectiveName)


@dataclass(frozen=True)
class Objective:
    """An objective says what a pool minimises in each step of its program.

    That is the time, the energy, their product (edp), or the energy within a deadline.
    """

    name: ObjectiveName = "time"
    # This is given exactly when the name is "deadline".
    deadline_s: float | None = None

    @classmethod
    def checked(
        cls,
        objective: object,
        deadline_s: object,
        argument_names: tuple[str, str] = ("objective", "deadline_s"),
    ) -> "Objective":
        """Make an objective from a user's arguments, or raise `InputError`.

        Error messages call the two arguments by `argument_names`.
        """
        objective_argument, deadline_argument = argument_names
        seconds = check(deadline_argument, Positive | None, deadline_s)
        if objective is None:
            return cls("deadline", seconds) if seconds else cls()
        name = str(objective).lower()
        if name not in OBJECTIVES:
            raise InputError(
                f"{objective_argument}: {objective!r} is not valid{suggest(name, OBJECTIVES)}; "
                f"it must be one of {', '.join(OBJECTIVES)}"
            )
        if name == "deadline" and not seconds:
            raise InputError(
                f"the objective deadline needs {deadline_argument}, in seconds for each step"
            )
        if seconds and name in ("time", "edp"):
            raise InputError(
                f"{deadline_argument} does not go with the objective {name}, "
                f"since a deadline is met on the least energy; leave {objective_argument} out"
            )
        return cls("deadline", seconds) if seconds else cls(cast(ObjectiveName, name))

    @property
    def steers(self) -> bool:
        """Tell whether the pool sets its nodes' frequencies under this objective."""
        return self.name != "time"

    def as_arguments(self) -> dict[str, Any]:
        """Return the objective under the keys that `Pool`, jobs and JSON output have for it."""
        return {"objective": self.name, "deadline_s": self.deadline_s}
