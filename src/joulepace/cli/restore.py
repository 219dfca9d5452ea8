"""The command `joulepace restore`."""

import contextlib
import os
import time
from pathlib import Path

import click

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings, SettingsByCluster
from joulepace.agent.state_dir import cpufreq_lock, default_state_dir
from joulepace.agent.stored_limit import LimitFile, describe
from joulepace.cli import board_options, options
from joulepace.common.errors import JoulepaceError
from joulepace.hal import cpufreq, mock

# A running agent notices within a step of its limiter that the limit is lifted.
AGENT_WAIT_S = 10.0
AGENT_POLL_S = 0.05


@click.command("restore")
@board_options.root
@board_options.state_dir
@click.option(
    "--keep-limit",
    is_flag=True,
    help="Leave a power limit standing, under its safe ceiling. The default in ExecStopPost.",
)
@options.as_json
def command(root: Path, state_dir: Path | None, keep_limit: bool, as_json: bool) -> None:
    """Put back the frequency settings that a killed agent has left, and lift any power limit."""
    state_dir = state_dir or default_state_dir(root)
    clusters = cpufreq.find_clusters(root)
    lease = Lease(clusters, SavedSettings.of_machine(root, state_dir))
    ceiling = Ceiling.of_machine(clusters, root, state_dir)
    # systemd sets this for a unit's stop commands alone, and a crash must not lift a limit.
    keep_limit = keep_limit or "SERVICE_RESULT" in os.environ
    found = ceiling.find_limit()
    is_mock = (state_dir / mock.REGISTERS_FILE).exists()
    lifted = None
    if found and not keep_limit:
        lifted = describe(*found)
        found[0].remove()
        if is_mock:
            mock.lift_ceilings(state_dir)
    restored: SettingsByCluster = {}
    with contextlib.ExitStack() as stack:
        try:
            if clusters:
                stack.enter_context(cpufreq_lock(root))
        except JoulepaceError:
            if not (found and lifted):
                raise
            _wait_for_agent(ceiling, found[0])
        else:
            # A mock's limit is no reason to put a ceiling on the machine that it runs on.
            own_limits = {} if is_mock and keep_limit else ceiling.recover()
            restored = lease.recover()
            for cluster, limits in own_limits.items():
                restored[cluster] = {**limits, **restored.get(cluster, {})}
    problems = [*lease.problems, *ceiling.problems]
    if as_json:
        options.print_json({"restored": restored, "problems": problems, "lifted": lifted})
    else:
        if found:
            click.echo(f"{'Lifted' if lifted else 'Kept'} {describe(*found)}.")
        for cluster, saved in restored.items():
            settings = ", ".join(f"{key} {value}" for key, value in saved.items())
            click.echo(f"Restored the cluster of {cluster}: {settings or 'nothing had changed'}")
        if not (found or restored or lease.needs_restore or ceiling.problems):
            click.echo("Nothing to restore.")
    if lease.needs_restore or ceiling.problems:
        raise JoulepaceError("some settings are not restored; mend the above, and run this again")


def _wait_for_agent(ceiling: Ceiling, file: LimitFile) -> None:
    """Wait until the running agent has lifted its ceiling, or its controller has set a new one."""
    deadline_s = time.monotonic() + AGENT_WAIT_S
    while ceiling.is_set() and file.is_gone():
        if time.monotonic() > deadline_s:
            raise JoulepaceError(
                "the power limit is lifted, but the running agent has left its ceiling in place; "
                "stop the agent, and run this again"
            )
        time.sleep(AGENT_POLL_S)
