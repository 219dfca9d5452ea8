"""The command `joulepace agent`."""

import socket
from pathlib import Path

import click

from joulepace import board_configs
from joulepace.agent import worker_supervisor
from joulepace.agent.daemon import AgentSettings, run_agent
from joulepace.cli import board_options, options
from joulepace.common.address import control_endpoint
from joulepace.common.cpu_quota import usable_cpus
from joulepace.common.errors import InputError
from joulepace.common.schema import Name, check
from joulepace.hal.spec import MeterSpec
from joulepace.wire.keys import load_identity


def _parse_workers(text: str) -> int:
    if text.lower() == "all":
        return usable_cpus()
    if not (text.isdecimal() and int(text) <= 1024):
        raise ValueError(f"{text!r} is not valid; it must be a whole number up to 1024, or all")
    return int(text)


@click.command("agent")
@options.controller
@click.option("--name", help="This node's name. Default: its key's name, or else the host name.")
@board_options.board
@click.option("--mock", metavar="B", help="Use a mock of board B, and no hardware.")
@board_options.meter
@click.option("--metered-by", metavar="NODE", help="This board hangs on a meter that NODE reads.")
@click.option("--no-sensors", is_flag=True, help="Leave this board's own power sensors alone.")
@board_options.root
@board_options.state_dir
@click.option(
    "--workers",
    type=_parse_workers,
    default="0",
    metavar="K",
    help="Run loops for clients in K processes, or with `all` in one for each core.",
)
@click.option("--worker-user", metavar="U", help="Run those as this user. Root must name one.")
@options.keys
@options.insecure
def command(
    address: str,
    name: str | None,
    board: str | None,
    mock: str | None,
    meters: tuple[MeterSpec, ...],
    metered_by: str | None,
    no_sensors: bool,
    root: Path,
    state_dir: Path | None,
    workers: int,
    worker_user: str | None,
    keys: Path | None,
    insecure: bool,
) -> None:
    """Report this board's power, and set its frequency for a controller."""
    for flag, value in (("--board", board), ("--meter", meters), ("--metered-by", metered_by)):
        if mock and value:
            raise InputError(f"{flag} is for real hardware and --mock replaces it; give only one")
    identity = load_identity(keys, "agent") if keys else None
    if identity and name and name != identity.name:
        raise InputError(f"the key in {keys} is for {identity.name}; leave out --name {name}")
    name = identity.name if identity else check("--name", Name, name or socket.gethostname())
    if mock:
        spec = board_configs.load_mock(mock)
    else:
        spec = board_configs.choose(root, board, meters, metered_by, node=name).spec
    run_agent(
        AgentSettings(
            endpoint=control_endpoint(address, has_keys=bool(keys), insecure=insecure),
            identity=identity,
            name=name,
            spec=spec,
            mock=bool(mock),
            root=root,
            state_dir=state_dir,
            workers=workers,
            worker_user=worker_supervisor.worker_user(worker_user) if workers else None,
            own_sensors=not no_sensors,
        )
    )
