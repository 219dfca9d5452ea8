"""Runs a case from this process, on its own workers, MPI ranks or agents."""

import time
from typing import Any

from rich.progress import Progress

from joulepace.cli.display import progress_bar
from joulepace.cli.qtm.arguments import QtmArguments
from joulepace.cli.qtm.summary import summary
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.pool.energy.objective import Objective
from joulepace.pool.pool import Pool
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.qtm import run
from joulepace.qtm.result import CrossingError

BAR_UPDATE_INTERVAL_S = 0.1


def run_case(arguments: QtmArguments) -> dict[str, Any]:
    """Run the case, save it to any `--out`, and return its summary."""
    # Only one rank returns from `Pool.mpi`, so only that one reports bad options below.
    pool = Pool.mpi() if arguments.mpi else None
    out = arguments.out
    if arguments.trajectory_every and not (out or arguments.as_json or arguments.checkpoint):
        raise InputError(
            "--trajectory-every: nothing would keep them; add --out FILE.npz or --json"
        )
    arguments.check_out()
    Schedule.parse(arguments.schedule)
    objective = arguments.checked_objective()
    if pool is None:
        pool = _open_pool(arguments, objective)
    try:
        with pool, progress_bar() as bar:
            result = run(
                arguments.case,
                pool=pool,
                schedule=arguments.schedule,
                particles=arguments.particles,
                steps=arguments.steps,
                progress=_StepBar(bar).update,
                trajectory_every=arguments.trajectory_every,
                checkpoint=arguments.checkpoint,
                checkpoint_interval_s=arguments.checkpoint_interval_s,
            )
    except CrossingError as error:
        if not out:
            raise
        error.result.save(out)
        raise JoulepaceError(f"{error}. {out} holds the run to step {error.result.steps}") from None
    if out:
        result.save(out)
    return summary(result, objective, pool)


def _open_pool(arguments: QtmArguments, objective: Objective) -> Pool:
    if arguments.address is None:
        return Pool.threads(arguments.workers or 1, **objective.as_arguments())
    return Pool.connect(
        arguments.address,
        keys=arguments.keys,
        insecure=arguments.insecure,
        workers=arguments.workers,
        **objective.as_arguments(),
    )


class _StepBar:
    """This object updates a progress bar only now and then, as that can take longer than a step."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Stepping", total=None)
        self._due_s = 0.0

    def update(self, done: int, total: int) -> None:
        now_s = time.monotonic()
        if now_s >= self._due_s:
            self._due_s = now_s + BAR_UPDATE_INTERVAL_S
            self._bar.update(self._task, completed=done, total=total)
