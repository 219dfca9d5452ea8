"""Defines `joulepace forget`, which takes a node that has left off a controller's list."""

from pathlib import Path

import click

from joulepace.cli import options
from joulepace.cli.display import say
from joulepace.common.address import control_endpoint
from joulepace.common.schema import Name
from joulepace.wire.client import forget_node
from joulepace.wire.keys import load_identity


@click.command("forget")
@click.argument("node", type=options.Checked(Name))
@options.controller
@options.keys
@options.insecure
def command(node: str, address: str, keys: Path | None, insecure: bool) -> None:
    """Stop listing a node that has left for good.

    NODE must be offline, not parked, and not named in full in the configuration. Its share of a
    budget goes to the other nodes. Its energy total is kept, and it may join again.
    """
    endpoint = control_endpoint(address, has_keys=bool(keys), insecure=insecure)
    forget_node(endpoint, load_identity(keys) if keys else None, node)
    say(f"The controller has forgotten {node}.")
