"""Defines `joulepace backup`, which copies the controller's state file."""

from pathlib import Path

import click

from joulepace.cli.display import say
from joulepace.common.files import check_writable_folder
from joulepace.controller.config import state_path_of
from joulepace.controller.store.backup import save_backup


@click.command("backup")
@click.argument("source", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    metavar="FILE",
    help="Where to save it. An earlier backup there is replaced.",
)
def command(source: Path, out: Path) -> None:
    """Save a complete copy of the state file. The controller may be running.

    SOURCE is the controller's state file, or its .toml configuration.
    """
    path = state_path_of(source)
    check_writable_folder(out.parent, "--out")
    save_backup(path, out)
    say(f"Saved a backup of {path} as {out}.")
