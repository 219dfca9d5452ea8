"""`joulepace controller` runs the central process, or checks its configuration."""

import dataclasses
import sys
from pathlib import Path

import click

from joulepace.cli import options
from joulepace.common.address import control_endpoint, host_port
from joulepace.common.errors import InputError
from joulepace.controller.config import Config, ServiceConfig, load_config
from joulepace.controller.daemon import ControllerOptions, run_controller
from joulepace.controller.store.database import check_path
from joulepace.wire.keys import Keyring

# The controller starts this for each submitted job. `-P` keeps its folder out of the module path.
JOB_COMMAND = (sys.executable, "-P", "-m", "joulepace.cli.qtm.job")


@click.command("controller")
@click.argument("path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Show the settings as understood, and start nothing.")
@click.option("--watch-only", is_flag=True, help="Set no frequency, whatever `mode` says.")
@options.keys
@options.insecure
@options.as_json
def command(
    path: Path, check: bool, watch_only: bool, keys: Path | None, insecure: bool, as_json: bool
) -> None:
    """Run the central process, which governs the services in CONFIG. SIGHUP reloads it."""
    if as_json and not check:
        raise InputError("--json goes with --check; for a running controller use `status --json`")

    def read_config() -> Config:
        config = load_config(path)
        return dataclasses.replace(config, keys=str(keys.absolute())) if keys else config

    config = read_config()
    try:
        endpoint = control_endpoint(config.listen, has_keys=bool(config.keys), insecure=insecure)
    except InputError as error:
        raise InputError(f"{path}: listen: {error}") from None
    check_path(Path(config.state))
    keyring = Keyring(Path(config.keys)) if config.keys else None
    if not check:
        run_controller(
            config, ControllerOptions(endpoint, keyring, watch_only, JOB_COMMAND, read_config)
        )
    elif as_json:
        options.print_json(config)
    else:
        _show(path, config)


def _show(path: Path, config: Config) -> None:
    keys = f"the keys in {config.keys}" if config.keys else "no keys"
    click.echo(f"{path} is valid. The controller listens on {config.listen} with {keys}.")
    click.echo(f"State: {config.state}, with {config.history_intervals} intervals of each service")
    page = host_port(config.http, "http") if config.http else None
    if page:
        reach = "this machine only" if page.is_loopback else "anyone who can reach that address"
        click.echo(f"Status page and metrics: http://{page}/, for {reach}")
    for service in config.service:
        _show_service(service)


def _describe_mode(service: ServiceConfig) -> str:
    if service.mode != "trial":
        return service.mode
    return (
        f"trial, in blocks of {service.trial.block_s:g} s, "
        f"{service.trial.baseline_share:.0%} of them under the boards' own governor"
    )


def _show_service(service: ServiceConfig) -> None:
    freqs = ", ".join(f"{mhz:g}" for mhz in service.freqs_mhz or ()) or "the boards' default"
    click.echo(
        f"\n{service.name}: {service.statistic} latency up to {service.target_ms:g} ms\n"
        f"  mode     {_describe_mode(service)}\n"
        f"  policy   {service.policy}, every {service.interval_s:g} s, by {service.signal}\n"
        f"  nodes    {', '.join(service.nodes)}\n"
        f"  MHz      {freqs}\n"
        f"  latency  from {service.source.describe()}"
    )
    if service.parking and service.parking.enabled:
        how = "powers them off" if service.parking.power_off else "idles them"
        click.echo(f"  parking  {how}, and keeps at least {service.parking.min_nodes}")
