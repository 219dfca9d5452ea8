"""`joulepace savings` shows what each service has saved against the boards' own governor."""

from pathlib import Path

import click

from joulepace.cli import options
from joulepace.cli.display import say, table
from joulepace.common.schema import as_text
from joulepace.controller.config import load_config
from joulepace.controller.savings.calculation import Saving, calculate_saving
from joulepace.controller.store.interval_reader import read_intervals
from joulepace.reports.units import SECONDS, amount, figure

_METHODS = {"trial": "by a trial", "estimate": "by an estimate"}


@click.command("savings")
@click.argument("source", type=click.Path(path_type=Path))
@options.as_json
def command(source: Path, as_json: bool) -> None:
    """Show the energy saved against the boards' own governor. The controller may be running.

    SOURCE is the controller's state file, or its .toml configuration. A service with mode = "trial"
    gives proof, and one that has been both watched and governed gives an estimate.
    """
    config = load_config(source) if source.suffix.lower() == ".toml" else None
    with read_intervals(Path(config.state) if config else source) as reader:
        configured = [service.name for service in config.service] if config else []
        names = configured or reader.services()
        savings = [calculate_saving(name, reader.intervals(name)) for name in names]
    if as_json:
        options.print_json({"services": savings})
        return
    if not savings:
        say('No service has an interval yet. Run the controller with mode = "trial" for one.')
    for saving in savings:
        _show(saving)


def _show(saving: Saving) -> None:
    say(f"{as_text(saving.name)}: {_headline(saving)}")
    if saving.method:
        say()
        table(["", as_text(saving.policy), "Baseline"], _rows(saving))
    for note in saving.notes:
        say(f"  {note}")
    if saving.notes:
        say()


def _headline(saving: Saving) -> str:
    if saving.method is None:
        return "no saving is known"
    against = f"against {saving.baseline}, {_METHODS[saving.method]}"
    if saving.saved_w is None:
        return f"no saving is known yet {against}"
    return (
        f"saved {saving.saved_w:.3g} W +/- {saving.ci95_w:.2g} {against}\n"
        f"  That is {saving.saved_kwh:.3g} kWh +/- {saving.ci95_kwh:.2g} in "
        f"{amount(saving.duration_s, SECONDS)}. Intervals are 95%, and energy is {saving.basis}."
    )


def _rows(saving: Saving) -> list[list[str]]:
    rows = [
        ["Time", amount(saving.duration_s, SECONDS), amount(saving.baseline_duration_s, SECONDS)]
    ]
    for label, spec, unit, *values in (
        ("Blocks", "d", "", saving.blocks, saving.baseline_blocks),
        ("Power at the same load", ".2f", " W", saving.power_w, saving.baseline_power_w),
        (
            "Energy for each request",
            ".3g",
            " J",
            saving.energy_per_request_j,
            saving.baseline_energy_per_request_j,
        ),
        ("Latency", ".0f", " ms", saving.latency_ms, saving.baseline_latency_ms),
        (f"Target of {saving.target_ms:g} ms met", ".1%", "", saving.qsr, saving.baseline_qsr),
    ):
        if values != [None, None]:
            rows.append([label, *(figure(value, spec, unit) for value in values)])
    return rows
