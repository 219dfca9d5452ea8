"""The command `joulepace doctor`. It prints plain text, since a board need not have rich."""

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
    diagnosis = diagnose(root, choice, state_dir or default_state_dir(root))
    if as_json:
        options.print_json(diagnosis)
        return
    problems = [f"! {problem}" for problem in diagnosis.problems]
    for line in (*_hardware_lines(diagnosis), *_power_lines(diagnosis), "", *problems):
        click.echo(as_text(line))
    if not diagnosis.problems:
        click.echo("No problems found.")


def _hardware_lines(diagnosis: Diagnosis) -> Iterator[str]:
    temperature = "" if diagnosis.temperature_c is None else f", at {diagnosis.temperature_c:.0f} C"
    yield f"Board: {diagnosis.model} ({diagnosis.board or 'no board file'}){temperature}"
    # A server has a cluster for every CPU, and they are mostly alike.
    alike: dict[str, list[int]] = {}
    for cluster in diagnosis.clusters:
        span = f"{cluster.freqs_khz[0] / 1000:g} to {cluster.freqs_khz[-1] / 1000:g} MHz"
        unsteered = "held at its top" if diagnosis.rule_obstacle else "slowed while idle"
        role = "steered" if cluster.steered else unsteered
        method = _METHODS[cluster.method]
        text = f"{span}, {cluster.driver}, {cluster.governor}; to be {role} by {method}"
        alike.setdefault(text, []).extend(cluster.cpus)
    for text, cpus in alike.items():
        yield f"  CPU {cpu_list(cpus)}: {text}"
    if diagnosis.rule_obstacle:
        yield f"Speed rule: cannot be followed, since {diagnosis.rule_obstacle}"
    else:
        yield "Speed rule: can be followed"


def _power_lines(diagnosis: Diagnosis) -> Iterator[str]:
    total = (
        "unknown" if diagnosis.power_w is None else f"{diagnosis.power_w:.2f} W, {diagnosis.basis}"
    )
    yield f"Power: {total}"
    for rail in diagnosis.rails:
        reading = "no reading" if rail.power_w is None else f"{rail.power_w:.3f} W"
        note = ""
        if rail.node:
            note = f", feeds {rail.node}"
        elif not rail.counted:
            note = ", not in the total"
        yield f"  {rail.name}: {reading} ({rail.sensor}{note})"
