"""These options describe a load, for `simulate` and `testbed`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import click

from joulepace.cli.options import Checked
from joulepace.common.errors import InputError
from joulepace.common.schema import between, suggest
from joulepace.sim.load import SHAPES
from joulepace.sim.trace import Trace, read_trace

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--load", default="gradual", help=f"{', '.join(SHAPES)}, or a trace file."),
    click.option("--from", "start", metavar="TIME", help="Replay the trace from this time on."),
    click.option("--to", "end", metavar="TIME", help="Replay the trace up to this time."),
    click.option(
        "--peak",
        type=Checked(Annotated[float, between(0.01, 2)], click.FLOAT),
        default=0.8,
        help="The highest load, as a share of what the nodes can serve at full speed.",
    ),
    click.option(
        "--arrivals",
        type=click.Choice(["closed", "open"], case_sensitive=False),
        default="closed",
        help="Users who wait for each answer, or requests that come regardless.",
    ),
)


def load(function: F) -> F:
    """Add the options that describe a load to a command."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def shape(name: str, start: str | None, end: str | None) -> str | Trace:
    """Turn `--load`, `--from` and `--to` into the name of a built-in shape, or a trace."""
    if name.lower() in SHAPES:
        if start or end:
            raise InputError("--from and --to go with a trace file")
        return name.lower()
    if not Path(name).exists():
        raise InputError(
            f"--load {name}{suggest(name, SHAPES)}: no such file; "
            f"it must be {', '.join(SHAPES)} or a trace file"
        )
    trace = read_trace(Path(name), start, end)
    for note in trace.notes:
        click.echo(f"{name}: {note}.", err=True)
    return trace
