"""Defines `joulepace firmware` and its commands `overlay`, `config` and `console`."""

import codecs
import contextlib
import dataclasses
import logging
import math
import re
from pathlib import Path
from typing import Annotated

import click

from joulepace.cli import options
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import replace_file
from joulepace.common.schema import OneOf, Positive, between, whole
from joulepace.firmware_tools import boot_partition
from joulepace.firmware_tools.boot_watch import BootWatch
from joulepace.firmware_tools.console import SerialConsole
from joulepace.firmware_tools.overlay import BUSES, SHUNT_CHIPS, Overlay, check_merge, find_bus
from joulepace.hal.spec import I2C_ADDRESSES

log = logging.getLogger(__name__)

DEFAULT_WAIT_S = 120.0

_FILE = click.Path(dir_okay=False, path_type=Path)
# This matches colours, cursor movements and all else by which a board could control our terminal.
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x07\x0b-\x1f\x7f-\x9f]")


@click.group("firmware")
def command() -> None:
    """Add a sensor to a board's device tree, edit its boot settings, or watch it boot."""


def _parse_bus(text: str) -> str:
    if re.fullmatch(r"(/[A-Za-z0-9,._+@-]+)+", text):
        return text
    if text.lower() not in BUSES:
        raise ValueError(
            f"{text!r} is not valid, since bus numbers differ between kernels; it must be i2c_1 "
            "(Shifter Shield pins 3 and 5), hsi2c_5 (pins 27 and 28), or the path of a node"
        )
    return BUSES[text.lower()]


def _parse_address(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text, 16) in I2C_ADDRESSES:
            return int(text, 16)
    raise ValueError(f"{text!r} is not valid; it must be hexadecimal, from 0x40 to 0x4f")


@command.command()
@click.option(
    "--bus",
    type=_parse_bus,
    default="i2c_1",
    metavar="BUS",
    show_default=True,
    help="On an XU4, i2c_1 or hsi2c_5. On any board, the path of the bus's node.",
)
@click.option(
    "--address",
    "addresses",
    type=_parse_address,
    multiple=True,
    default=["0x40"],
    metavar="HEX",
    show_default=True,
    help="Give it once for each sensor.",
)
@click.option(
    "--shunt-mohm",
    type=options.Checked(Annotated[float, between(0.1, 1000)], click.FLOAT),
    default=10,
    show_default=True,
    help="The shunt resistor, in milliohms.",
)
@click.option(
    "--chip",
    type=options.Checked(Annotated[str, OneOf(SHUNT_CHIPS)]),
    default=SHUNT_CHIPS[0],
    help=f"One of {', '.join(SHUNT_CHIPS)}; the first is the default.",
)
@click.option(
    "--base",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.dtb",
    help="Fit the overlay to the board's own tree, and check that it merges.",
)
@click.option("--out", type=_FILE, metavar="FILE.dtbo", help="Default: ./CHIP.dtbo.")
@click.option("--force", is_flag=True, help="Replace files that differ.")
@options.as_json
def overlay(
    bus: str,
    addresses: tuple[int, ...],
    shunt_mohm: float,
    chip: str,
    base: Path | None,
    out: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write and compile a device-tree overlay for an added INA231."""
    out = out or Path(f"{chip}.dtbo")
    if out.suffix != ".dtbo" or not out.parent.is_dir():
        raise InputError(f"--out: {out} must end in .dtbo, and be in a folder that exists")
    bus = find_bus(base, bus) if base else bus
    wanted = Overlay(bus, chip, tuple(sorted(set(addresses))), round(shunt_mohm * 1000))
    if base:
        check_merge(base, wanted)
    source = out.with_suffix(".dts")
    files = {source: wanted.source.encode(), out: wanted.compile()}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data and not force:
            raise InputError(f"{path} exists and differs; choose another --out, or pass --force")
    for path, data in files.items():
        _write(path, data)
    if as_json:
        paths = {
            "source": str(source),
            "overlay": str(out),
            "merges_with": str(base) if base else None,
        }
        options.print_json(paths | dataclasses.asdict(wanted))
        return
    click.echo(f"Wrote {source} and {out}." + (f" It merges with {base}." if base else ""))
    click.echo("With it in the boot partition's overlays folder, switch it on and reboot:")
    click.echo(f"  joulepace firmware config /media/boot/config.ini --add-overlay {out.stem}")


def _write(path: Path, data: bytes) -> None:
    try:
        replace_file(path, lambda file: file.write(data))
    except OSError as error:
        raise JoulepaceError(f"{path}: cannot be written: {error.strerror}") from None


@command.command()
@click.argument("path", metavar="FILE", type=_FILE)
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Change a setting.")
@click.option("--add-overlay", "added", multiple=True, metavar="NAME", help="Load it at boot.")
@click.option("--remove-overlay", "removed", multiple=True, metavar="NAME", help="Stop loading it.")
@click.option("--force", is_flag=True, help="Let --set add a key that is not known.")
@click.option("--dry-run", is_flag=True, help="Show the diff, and write nothing.")
@options.as_json
def config(
    path: Path,
    pairs: tuple[str, ...],
    added: tuple[str, ...],
    removed: tuple[str, ...],
    force: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Show or edit an Odroid's config.ini, keeping its comments and a backup."""
    ini = boot_partition.load(path)
    before = bytes(ini)
    try:
        # The profile goes first, since it decides which line each of the others is.
        for pair in sorted(pairs, key=lambda pair: not pair.startswith("overlay_profile")):
            key, equals, value = pair.partition("=")
            if not equals:
                raise InputError(f"--set {pair!r} is not valid; it must be KEY=VALUE")
            ini.set(key.strip(), value.strip(), allow_new=force)
        for name in removed:
            ini.remove_overlay(name)
        for name in added:
            ini.add_overlay(name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    after = bytes(ini)
    diff = boot_partition.diff(path, before, after)
    warnings = list(boot_partition.warnings(path, ini))
    backup = boot_partition.save(path, before, after) if diff and not dry_run else None
    if as_json:
        found = {"settings": ini.settings, "overlays": ini.overlays, "warnings": warnings}
        options.print_json(found | {"diff": diff, "backup": str(backup) if backup else None})
        return
    if not (pairs or added or removed):
        _show("\n".join(f"{key}={value}" for key, value in ini.settings.items()))
    elif not diff:
        click.echo(f"{path} has these settings already.")
    else:
        done = f"The old file is {backup}. Reboot to use the new one."
        _show(f"{diff}\n{done if backup else 'Nothing was written.'}")
    for warning in warnings:
        _show(f"! {warning}", err=True)


def _show(text: str, err: bool = False) -> None:
    """Print text from a file, without the codes that would control the terminal."""
    click.echo(_CONTROLS.sub("", text), err=err)


@command.command()
@click.argument("port")
@click.option(
    "--baud",
    type=options.Checked(Annotated[int, whole(300, 4_000_000)], click.INT),
    default=115200,
    show_default=True,
)
@click.option("--log", "log_path", type=_FILE, metavar="FILE", help="Append every byte to FILE.")
@click.option("--stop", is_flag=True, help="Interrupt the next boot, and end at U-Boot's prompt.")
@click.option("--until", metavar="TEXT", help="End when the board prints TEXT.")
@click.option(
    "--seconds",
    type=options.Checked(Positive, click.FLOAT),
    help=f"End after this long. Default: {DEFAULT_WAIT_S:g} with --stop or --until, "
    "else at Ctrl-C.",
)
@options.as_json
def console(
    port: str,
    baud: int,
    log_path: Path | None,
    stop: bool,
    until: str | None,
    seconds: float | None,
    as_json: bool,
) -> None:
    """Capture the serial console on PORT. Only --stop sends anything to the board."""
    if stop and until:
        raise InputError("--stop and --until each say when to end; give only one")
    watch = BootWatch(stop, until.encode() if until else None)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with contextlib.ExitStack() as stack:
        serial_console = stack.enter_context(contextlib.closing(SerialConsole(port, baud)))
        file = stack.enter_context(log_path.open("ab", buffering=0)) if log_path else None

        def on_data(data: bytes) -> None:
            if file:
                file.write(data)
            click.echo(_CONTROLS.sub("", decoder.decode(data)), nl=False, err=as_json)

        log.info("listening on %s at %d baud%s", port, baud, "; reset the board" if stop else "")
        with contextlib.suppress(KeyboardInterrupt):
            serial_console.follow(
                watch, seconds or (DEFAULT_WAIT_S if stop or until else math.inf), on_data
            )
    click.echo(err=True)
    problem = _console_problem(watch, baud, stop, until)
    if as_json:
        seen = {"bytes": watch.received_bytes, "gaps": serial_console.gaps, "prompt": watch.prompt}
        options.print_json(seen | {"problem": problem})
    if problem:
        raise JoulepaceError(f"{port}: {problem}")
    if watch.prompt:
        log.info("the board waits at U-Boot's prompt; `boot` there lets it go on")


def _console_problem(watch: BootWatch, baud: int, stop: bool, until: str | None) -> str | None:
    if watch.prompt or watch.has_found:
        return None
    if watch.has_missed:
        return "U-Boot did not stop; check the wire to the board's RX pin, and its bootdelay"
    if not watch.received_bytes:
        return "nothing arrived; check the wire from the board's TX pin, and reset the board"
    if watch.is_noise:
        return f"what arrived is not text, so the baud rate is probably not {baud}; set --baud"
    if stop:
        return "no U-Boot prompt appeared; reset the board after starting this command"
    return f"{until!r} did not appear; allow more --seconds" if until else None
