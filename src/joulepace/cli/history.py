"""Defines `joulepace history`, which prints the stored intervals."""

import sys
from datetime import datetime
from pathlib import Path

import click

from joulepace.common.errors import InputError
from joulepace.controller.config import state_path_of
from joulepace.controller.store.csv_export import write_csv


@click.command("history")
@click.argument("source", type=click.Path(path_type=Path))
@click.option("--service", metavar="NAME", help="Only this service's intervals.")
@click.option(
    "--since",
    metavar="TIME",
    help="Only from this date or time on, such as 2025-03-01T14:00. Local unless it ends in Z.",
)
def command(source: Path, service: str | None, since: str | None) -> None:
    """Print the stored intervals as CSV. The controller may be running.

    SOURCE is the controller's state file, or its .toml configuration.
    """
    path = state_path_of(source)
    write_csv(path, sys.stdout, service, None if since is None else _unix_s(since))


def _unix_s(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"--since: {text!r} is not valid; it must be like 2025-03-01 or 2025-03-01T14:00Z"
        ) from None
