"""`joulepace qtm`."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.progress import Progress

from joulepace.cli import options
from joulepace.cli.display import progress_bar, say
from joulepace.cli.qtm.summary import show, summary
from joulepace.common.address import control_endpoint
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import MAX_SETTINGS_BYTES, read_text, replace_file
from joulepace.common.schema import NonNegative, Positive, parse
from joulepace.pool.energy.objective import Objective
from joulepace.pool.pool import Pool
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.qtm import run
from joulepace.qtm.case import Particles, Steps, load_case
from joulepace.qtm.checkpoint import DEFAULT_INTERVAL_S
from joulepace.qtm.history import TrajectoryEvery
from joulepace.qtm.result import CrossingError
from joulepace.reports.inputs import from_json
from joulepace.wire.client import JobClient
from joulepace.wire.job_messages import JobId, JobSpec
from joulepace.wire.keys import load_identity
from joulepace.wire.pool_messages import WorkerCount

_FILE = click.Path(dir_okay=False, path_type=Path)
_CONTROLLER = {"address", "keys", "insecure"}
_CASE = {"case", "particles", "steps", "schedule", "trajectory_every"}
_KEEPING = {"out", "checkpoint", "checkpoint_interval_s"}
_POOL = {"workers", "objective", "deadline_s"}
# Each way to run, by the option that chooses it, and what else it takes.
_TAKES = {
    "discard": _CONTROLLER,
    "collect": _CONTROLLER | {"out"},
    "submit": _CONTROLLER | _CASE | _POOL,
    "mpi": _CASE | _KEEPING,
    "address": _CONTROLLER | _CASE | _KEEPING | _POOL,
}


@click.command("qtm")
@click.argument("case", metavar="[CASE.toml]", required=False, type=click.Path(path_type=Path))
@click.option("--particles", type=options.Checked(Particles, click.INT), help="Overrides the case.")
@click.option("--steps", type=options.Checked(Steps, click.INT), help="Overrides the case.")
@click.option(
    "--workers",
    type=options.Checked(WorkerCount, click.INT),
    help="Processes that compute. Default: 1, which is serial, or all that a controller lends.",
)
@click.option(
    "--schedule",
    default="auto",
    show_default=True,
    help="A technique, or a selector that learns one for each loop.",
)
@click.option(
    "--objective",
    metavar="[time|energy|edp]",
    help="What to spend the least of. The default, time, touches no frequency.",
)
@click.option(
    "--deadline",
    "deadline_s",
    type=options.Checked(Positive, click.FLOAT),
    metavar="SECONDS",
    help="Take no longer than this for each step, on the least energy.",
)
@click.option(
    "--out",
    type=_FILE,
    metavar="FILE.npz",
    help="Save the final x, velocity, density and phase, and any trajectories.",
)
@click.option(
    "--trajectory-every",
    type=options.Checked(TrajectoryEvery, click.INT),
    metavar="STEPS",
    help="Put the positions at every so many steps into --out, and a few into --json.",
)
@click.option(
    "--checkpoint",
    type=_FILE,
    metavar="FILE",
    help="Keep the run's state here, and resume from it if it exists.",
)
@click.option(
    "--checkpoint-interval",
    "checkpoint_interval_s",
    type=options.Checked(NonNegative, click.FLOAT),
    default=DEFAULT_INTERVAL_S,
    show_default=True,
    metavar="SECONDS",
    help="How often --checkpoint is written.",
)
@click.option("--mpi", is_flag=True, help="Use the ranks that mpiexec or srun has started.")
@click.option("--controller", "address", metavar="ADDR", help="Use this controller's agents.")
@click.option("--submit", is_flag=True, help="Leave the run with the controller, and return.")
@click.option(
    "--collect",
    type=options.Checked(JobId),
    metavar="RUN",
    help="Wait for a submitted run, and fetch its result.",
)
@click.option(
    "--discard",
    type=options.Checked(JobId),
    metavar="RUN",
    help="Stop a submitted run, and delete what the controller holds of it.",
)
@options.keys
@options.insecure
@options.as_json
@click.pass_context
def command(context: click.Context, /, as_json: bool, **given: Any) -> None:
    """Propagate a wave packet by the quantum trajectory method.

    Without a case file, a Gaussian packet meets an Eckart barrier.
    """
    way = _way(context)
    if way == "submit":
        _submit(given, as_json)
    elif way == "discard":
        with _held(given, given["discard"]) as held:
            gone = held.discard()
        if as_json:
            options.print_json(gone)
        else:
            say(f"Discarded run {gone.id}.")
    else:
        told = _collect(given) if way == "collect" else _run(given, as_json)
        (options.print_json if as_json else show)(told)


def _way(context: click.Context) -> str | None:
    """How the options ask to run. None: on this machine."""
    flags = {
        each.name: each.opts[0] if each.name != "case" else "a case file"
        for each in context.command.params
        if each.name and context.get_parameter_source(each.name) is not ParameterSource.DEFAULT
    }
    way = next((name for name in _TAKES if name in flags), None)
    takes = _TAKES[way] if way else _CASE | _KEEPING | _POOL
    for name in flags:
        if name not in {*takes, way, "as_json"}:
            problem = f"does not go with {flags[way]}" if way else "needs --controller ADDR"
            later = "; give it to --collect" if (way, name) == ("submit", "out") else ""
            raise InputError(f"{flags[name]} {problem}{later}")
    return way


def _run(given: dict[str, Any], as_json: bool) -> dict[str, Any]:
    # First, so that of all the ranks only one goes on to complain.
    pool = Pool.mpi() if given["mpi"] else None
    out = given["out"]
    if given["trajectory_every"] and not (out or as_json or given["checkpoint"]):
        raise InputError(
            "--trajectory-every: nothing would keep them; add --out FILE.npz or --json"
        )
    _check_out(given)
    Schedule.parse(given["schedule"])
    goal = _goal(given)
    try:
        with pool or _pool(given, goal) as pool, progress_bar() as bar:
            result = run(
                pool=pool,
                progress=_StepBar(bar).update,
                **{name: given[name] for name in (_CASE | _KEEPING) - {"out"}},
            )
    except CrossingError as error:
        if not out:
            raise
        error.result.save(out)
        raise JoulepaceError(f"{error}. {out} holds the run to step {error.result.steps}") from None
    if out:
        result.save(out)
    return summary(result, goal, pool)


class _StepBar:
    """A step may be shorter than an update of the bar."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task, self._due_s = bar, bar.add_task("Stepping", total=None), 0.0

    def update(self, done: int, total: int) -> None:
        if (now_s := time.monotonic()) >= self._due_s:
            self._due_s = now_s + 0.1
            self._bar.update(self._task, completed=done, total=total)


def _goal(given: dict[str, Any]) -> Objective:
    return Objective.checked(given["objective"], given["deadline_s"], ("--objective", "--deadline"))


def _pool(given: dict[str, Any], goal: Objective) -> Pool:
    if given["address"] is None:
        return Pool(given["workers"] or 1, **goal._asdict())
    link = {name: given[name] for name in ("keys", "insecure", "workers")}
    return Pool.connect(given["address"], **link, **goal._asdict())


def _submit(given: dict[str, Any], as_json: bool) -> None:
    Schedule.parse(given["schedule"])
    path = given["case"]
    if path and path.exists() and not path.is_file():
        raise InputError(f"{path}: a case to submit must be an ordinary file")
    case = load_case(path, given["particles"], given["steps"])
    fields = {name: given[name] for name in ("schedule", "workers", "trajectory_every")}
    fields |= {"particles": case.particles, "steps": case.steps, **_goal(given)._asdict()}
    order = parse(JobSpec, {**fields, "case": path and read_text(path, MAX_SETTINGS_BYTES)})
    with _held(given) as held:
        status = held.submit(order)
    if as_json:
        options.print_json(status)
    else:
        say(f"Submitted as run {status.id}. `joulepace status` shows its progress.")
        say(f"For its result, run this command with: --collect {status.id} --out FILE.npz")


def _collect(given: dict[str, Any]) -> dict[str, Any]:
    _check_out(given)
    out = given["out"]
    with _held(given, given["collect"]) as held, progress_bar() as bar:
        task = bar.add_task("Waiting", total=None)
        news = held.wait(
            lambda run: bar.update(
                task, description=run.state.capitalize(), completed=run.steps_done, total=run.steps
            )
        )
        if out and news.summary:
            replace_file(out, held.download)
    if news.run.problem or not news.summary:
        kept = (
            f". {out} holds the run to step {news.run.steps_done}" if out and news.summary else ""
        )
        raise JoulepaceError(f"run {news.run.id} failed: {news.run.problem}{kept}")
    try:
        from_json(news.summary, "its summary")
    except InputError as error:
        advice = f"{out} holds its result" if out else "--out FILE.npz fetches its result"
        problem = str(error).partition(";")[0]
        raise JoulepaceError(f"run {news.run.id}: {problem}; {advice}") from None
    told: dict[str, Any] = json.loads(news.summary)
    return told


def _held(given: dict[str, Any], id: str | None = None) -> contextlib.closing[JobClient]:
    keys, address = given["keys"], given["address"] or options.CONTROLLER
    endpoint = control_endpoint(address, has_keys=bool(keys), insecure=given["insecure"])
    return contextlib.closing(JobClient(endpoint, load_identity(keys) if keys else None, id))


def _check_out(given: dict[str, Any]) -> None:
    """Before the run, so that its result is not lost."""
    if not (out := given["out"]):
        return
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f"--out: {out.parent} is not a folder that you can write to")
    for role in ("case", "checkpoint"):
        if given[role] and out.resolve() == given[role].resolve():
            raise InputError(f"--out: {out} is the {role} file; choose another name")
