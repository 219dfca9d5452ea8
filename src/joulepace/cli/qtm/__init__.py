"""`joulepace qtm` propagates a wave packet.

This module parses the options. `direct` runs a case from this process, and `submitted` leaves one
with a controller, which runs it in `job`. `summary` reports the result.
"""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from joulepace.cli import options
from joulepace.cli.qtm import direct, submitted
from joulepace.cli.qtm.arguments import QtmArguments
from joulepace.cli.qtm.summary import show
from joulepace.common.errors import InputError
from joulepace.common.schema import NonNegative, Positive
from joulepace.qtm.case import Particles, Steps
from joulepace.qtm.checkpoint import DEFAULT_INTERVAL_S
from joulepace.qtm.history import TrajectoryEvery
from joulepace.wire.job_messages import JobId
from joulepace.wire.pool_messages import WorkerCount

_FILE = click.Path(dir_okay=False, path_type=Path)
# These groups of options go by their parameters' names.
_CONTROLLER = {"address", "keys", "insecure"}
_CASE = {"case", "particles", "steps", "schedule", "trajectory_every"}
_FILES = {"out", "checkpoint", "checkpoint_interval_s"}
_POOL = {"workers", "objective", "deadline_s"}
# Each mode is named by the option that chooses it, and allows these others. The first wins.
_MODES = {
    "discard": _CONTROLLER,
    "collect": _CONTROLLER | {"out"},
    "submit": _CONTROLLER | _CASE | _POOL,
    "mpi": _CASE | _FILES,
    "address": _CONTROLLER | _CASE | _FILES | _POOL,
}


@click.command("qtm")
@click.argument("case", metavar="[CASE.toml]", required=False, type=click.Path(path_type=Path))
@click.option("--particles", type=options.Checked(Particles, click.INT), help="Overrides the case.")
@click.option("--steps", type=options.Checked(Steps, click.INT), help="Overrides the case.")
@click.option(
    "--workers",
    type=options.Checked(WorkerCount, click.INT),
    help="Threads that compute. Default: 1. With --controller: processes, by default all.",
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
@options.controller_option("Use this controller's agents.")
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
def command(context: click.Context, /, **values: Any) -> None:
    """Propagate a wave packet by the quantum trajectory method.

    Without a case file, a Gaussian packet meets an Eckart barrier.
    """
    mode = _choose_mode(context)
    arguments = QtmArguments(**values)
    if mode == "submit":
        submitted.submit(arguments)
    elif mode == "discard":
        submitted.discard(arguments)
    else:
        output = submitted.collect(arguments) if mode == "collect" else direct.run_case(arguments)
        if arguments.as_json:
            options.print_json(output)
        else:
            show(output)


def _choose_mode(context: click.Context) -> str | None:
    """Return the key of `_MODES` that the options choose, or None for a run on this machine.

    An option that does not go with that mode raises `InputError`.
    """
    # This maps each parameter that the user gave to what a message calls it.
    given = {}
    for parameter in context.command.params:
        name = parameter.name
        if name and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            given[name] = "a case file" if name == "case" else parameter.opts[0]
    mode = next((name for name in _MODES if name in given), None)
    allowed = _MODES[mode] if mode else _CASE | _FILES | _POOL
    for name, flag in given.items():
        if name in {*allowed, mode, "as_json"}:
            continue
        problem = f"does not go with {given[mode]}" if mode else "needs --controller ADDR"
        if mode == "submit" and name == "out":
            problem += "; give it to --collect"
        raise InputError(f"{flag} {problem}")
    return mode
