"""The options of the commands that touch hardware."""

from pathlib import Path

import click

from joulepace import board_configs
from joulepace.board_configs.checks import parse_meter
from joulepace.cli import options

board = click.option(
    "--board",
    metavar="B",
    help=f"Skip detection: a board file of your own, or one of {', '.join(board_configs.names())}.",
)
meter = click.option(
    "--meter",
    "meters",
    type=parse_meter,
    multiple=True,
    metavar="MODEL:PORT",
    help="Read a smartpower2 or smartpower3. Add ,baud=N or ,ch0=NODE or ,ch1=NODE as needed.",
)
root = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    metavar="DIR",
    help="Find the hardware in DIR/sys and DIR/proc.",
)
state_dir = click.option(
    "--state-dir",
    type=options.FOLDER,
    metavar="DIR",
    help="Where the original settings are kept while a frequency is held.",
)
