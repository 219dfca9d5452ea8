"""The command `joulepace restore`."""

import contextlib
from pathlib import Path

import click

from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.state_dir import cpufreq_lock, default_state_dir
from joulepace.cli import board_options, options
from joulepace.common.errors import JoulepaceError
from joulepace.hal import cpufreq


@click.command("restore")
@board_options.root
@board_options.state_dir
@options.as_json
def command(root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Put back the frequency settings that a killed agent has left behind."""
    clusters = cpufreq.find_clusters(root)
    lease = Lease(clusters, SavedSettings.of_machine(root, state_dir or default_state_dir(root)))
    with cpufreq_lock(root) if clusters else contextlib.nullcontext():
        restored = lease.recover()
    if as_json:
        options.print_json({"restored": restored, "problems": lease.problems})
    else:
        for cluster, saved in restored.items():
            settings = ", ".join(f"{key} {value}" for key, value in saved.items())
            click.echo(f"Restored the cluster of {cluster}: {settings or 'nothing had changed'}")
        if not (restored or lease.needs_restore):
            click.echo("Nothing to restore.")
    if lease.needs_restore:
        raise JoulepaceError("some settings are not restored; mend the above, and run this again")
