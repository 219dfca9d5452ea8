"""Holds the options of `joulepace qtm`, and the checks that its modes share."""

from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.files import check_writable_folder
from joulepace.pool.energy.objective import Objective


@dataclass(frozen=True, kw_only=True)
class QtmArguments:
    """These are the command's options, as click has parsed them. `--help` describes each."""

    case: Path | None
    particles: int | None
    steps: int | None
    workers: int | None
    schedule: str
    objective: str | None
    deadline_s: float | None
    out: Path | None
    trajectory_every: int | None
    checkpoint: Path | None
    checkpoint_interval_s: float
    mpi: bool
    address: str | None
    submit: bool
    collect: str | None
    discard: str | None
    keys: Path | None
    insecure: bool
    as_json: bool

    def checked_objective(self) -> Objective:
        """Return what `--objective` and `--deadline` ask for together."""
        return Objective.checked(self.objective, self.deadline_s, ("--objective", "--deadline"))

    def check_out(self) -> None:
        """Refuse an unusable `--out`. Call it before the run, so that no result is lost."""
        out = self.out
        if not out:
            return
        check_writable_folder(out.parent, "--out")
        for role, path in (("case", self.case), ("checkpoint", self.checkpoint)):
            if path and out.resolve() == path.resolve():
                raise InputError(f"--out: {out} is the {role} file; choose another name")
