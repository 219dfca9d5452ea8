"""The options of the commands that touch hardware."""

import re
from pathlib import Path

import click

from joulepace import board_configs
from joulepace.cli import options
from joulepace.common.schema import FieldError, parse
from joulepace.hal.spec import MeterSpec


def parse_meter(text: str) -> MeterSpec:
    """Parse the value of `--meter`, which is MODEL:PORT[,baud=N][,ch0=NODE][,ch1=NODE]."""
    device, *settings = (word.strip() for word in text.split(","))
    model, _, port = device.partition(":")
    if not port:
        raise FieldError(f"{text!r} is not valid; it must be like smartpower3:/dev/ttyUSB0")
    table: dict[str, object] = {"model": model, "port": port}
    for setting in settings:
        key, _, value = setting.partition("=")
        is_number = key == "baud" and re.fullmatch("[0-9]{1,9}", value)
        table[key] = int(value) if is_number else value
    return parse(MeterSpec, table)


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
