"""`joulepace doctor`. It prints plain text, since a board need not have rich."""

from collections.abc import Iterator
from pathlib import Path

import click

from joulepace import board_configs
from joulepace.agent.doctor import Diagnosis, diagnose
from joulepace.agent.state_dir import default_state_dir
from joulepace.cli import board_options, options
from joulepace.common.schema import as_text
from joulepace.hal.spec import MeterSpec
from joulepace.hal.sysfs import cpu_list

_METHODS = {"userspace": "the userspace governor", "limits": "its limits"}


@click.command("doctor")
@board_options.board
@board_options.meter
@board_options.root
@board_options.state_dir
@options.as_json
def command(
    board: str | None,
    meters: tuple[MeterSpec, ...],
    root: Path,
    state_dir: Path | None,
    as_json: bool,
) -> None:
    """Show what this machine offers, what it lacks, and how to mend that. It changes nothing."""
    choice = board_configs.choose(root, board, meters)
    found = diagnose(root, choice, state_dir or default_state_dir(root))
    if as_json:
        options.print_json(found)
        return
    for line in (*_hardware(found), *_power(found), "", *(f"! {each}" for each in found.problems)):
        click.echo(as_text(line))
    if not found.problems:
        click.echo("No problems found.")


def _hardware(found: Diagnosis) -> Iterator[str]:
    heat = "" if found.temperature_c is None else f", at {found.temperature_c:.0f} C"
    yield f"Board: {found.model} ({found.board or 'no board file'}){heat}"
    # A server has a cluster for every CPU, and they are mostly alike.
    alike: dict[str, list[int]] = {}
    for each in found.clusters:
        span = f"{each.freqs_khz[0] / 1000:g} to {each.freqs_khz[-1] / 1000:g} MHz"
        role = "steered" if each.steered else "held at its top"
        text = f"{span}, {each.driver}, {each.governor}; to be {role} by {_METHODS[each.method]}"
        alike.setdefault(text, []).extend(each.cpus)
    for text, cpus in alike.items():
        yield f"  CPU {cpu_list(cpus)}: {text}"


def _power(found: Diagnosis) -> Iterator[str]:
    total = "unknown" if found.power_w is None else f"{found.power_w:.2f} W, {found.basis}"
    yield f"Power: {total}"
    for rail in found.rails:
        reading = "no reading" if rail.power_w is None else f"{rail.power_w:.3f} W"
        note = f", feeds {rail.node}" if rail.node else "" if rail.counted else ", not in the total"
        yield f"  {rail.name}: {reading} ({rail.sensor}{note})"
