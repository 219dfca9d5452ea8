"""`--submit` leaves a case with a controller as a job, which `--collect` or `--discard` ends."""

import contextlib
import json
from typing import Any

from joulepace.cli import options
from joulepace.cli.display import progress_bar, say
from joulepace.cli.qtm.arguments import QtmArguments
from joulepace.common.address import control_endpoint
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import MAX_SETTINGS_BYTES, read_text, replace_file
from joulepace.common.schema import parse
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.qtm.case import load_case
from joulepace.reports.inputs import from_json
from joulepace.wire.client import JobClient
from joulepace.wire.job_messages import JobSpec
from joulepace.wire.keys import load_identity


def submit(arguments: QtmArguments) -> None:
    """Check the case, send it to the controller, and print the job's id."""
    Schedule.parse(arguments.schedule)
    path = arguments.case
    if path and path.exists() and not path.is_file():
        raise InputError(f"{path}: a case to submit must be an ordinary file")
    case = load_case(path, arguments.particles, arguments.steps)
    fields = {
        "schedule": arguments.schedule,
        "workers": arguments.workers,
        "trajectory_every": arguments.trajectory_every,
        "particles": case.particles,
        "steps": case.steps,
        **arguments.checked_objective().as_arguments(),
        "case": read_text(path, MAX_SETTINGS_BYTES) if path else None,
    }
    spec = parse(JobSpec, fields)
    with _connect(arguments) as client:
        status = client.submit(spec)
    if arguments.as_json:
        options.print_json(status)
    else:
        say(f"Submitted as run {status.id}. `joulepace status` shows its progress.")
        say(f"For its result, run this command with: --collect {status.id} --out FILE.npz")


def collect(arguments: QtmArguments) -> dict[str, Any]:
    """Wait for a job to end, fetch its result to any `--out`, and return its summary."""
    arguments.check_out()
    out = arguments.out
    with _connect(arguments, arguments.collect) as client, progress_bar() as bar:
        task = bar.add_task("Waiting", total=None)
        reply = client.wait(
            lambda job: bar.update(
                task, description=job.state.capitalize(), completed=job.steps_done, total=job.steps
            )
        )
        # A job whose trajectories crossed has failed, but still has a summary and a result.
        if out and reply.summary:
            replace_file(out, client.download)
    status = reply.run
    if status.problem or not reply.summary:
        message = f"run {status.id} failed: {status.problem}"
        if out and reply.summary:
            message += f". {out} holds the run to step {status.steps_done}"
        raise JoulepaceError(message)
    # The summary comes from another machine, so it is checked before it is shown.
    try:
        from_json(reply.summary, "its summary")
    except InputError as error:
        advice = f"{out} holds its result" if out else "--out FILE.npz fetches its result"
        problem = str(error).partition(";")[0]
        raise JoulepaceError(f"run {status.id}: {problem}; {advice}") from None
    output: dict[str, Any] = json.loads(reply.summary)
    return output


def discard(arguments: QtmArguments) -> None:
    """Stop a job, and have the controller delete its files."""
    with _connect(arguments, arguments.discard) as client:
        status = client.discard()
    if arguments.as_json:
        options.print_json(status)
    else:
        say(f"Discarded run {status.id}.")


def _connect(arguments: QtmArguments, job_id: str | None = None) -> contextlib.closing[JobClient]:
    keys = arguments.keys
    address = arguments.address or options.CONTROLLER
    endpoint = control_endpoint(address, has_keys=bool(keys), insecure=arguments.insecure)
    identity = load_identity(keys) if keys else None
    return contextlib.closing(JobClient(endpoint, identity, job_id))
