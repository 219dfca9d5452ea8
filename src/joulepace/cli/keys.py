"""The command `joulepace keys`."""

from pathlib import Path

import click

from joulepace.cli import options
from joulepace.common.schema import Name
from joulepace.wire import keys

_folder = click.argument("folder", metavar="DIR", type=options.FOLDER)
_name = click.argument("name", type=options.Checked(Name))


@click.group("keys")
def command() -> None:
    """Make and revoke the keys that are needed off loopback."""


@command.command()
@_folder
def init(folder: Path) -> None:
    """Make the controller's key in DIR."""
    keys.create_controller_key(folder)
    click.echo(f"Made the controller's key. Start it with --keys {folder}, and add each board:")
    click.echo(f"  joulepace keys add {folder} NAME    # or let `joulepace deploy` do it")


@command.command()
@_folder
@_name
@click.option(
    "--role",
    type=click.Choice(keys.PEER_ROLES, case_sensitive=False),
    default="agent",
    show_default=True,
)
@click.option("--out", type=options.FOLDER, metavar="DIR", help="Default: ./NAME-keys.")
def add(folder: Path, name: str, role: keys.Role, out: Path | None) -> None:
    """Make a key for NAME, and authorise it in the controller's DIR."""
    out = out or Path(f"{name}-keys")
    keys.issue(folder, name, role, out)
    click.echo(
        f"Made a key for the {role} {name}. Move {out} to its machine, and use it as --keys."
    )


@command.command("list")
@_folder
@options.as_json
def list_keys(folder: Path, as_json: bool) -> None:
    """Show the keys that the controller's DIR authorises."""
    keys.load_identity(folder, "controller")
    peers = keys.authorised_peers(folder)
    if as_json:
        options.print_json({"keys": peers})
    else:
        click.echo("\n".join(f"{peer.role:7} {peer.name}" for peer in peers) or "No keys yet.")


@command.command()
@_folder
@_name
def revoke(folder: Path, name: str) -> None:
    """Withdraw NAME's key. A running controller follows within seconds."""
    keys.revoke(folder, name)
    click.echo(f"Revoked the key of {name}.")
