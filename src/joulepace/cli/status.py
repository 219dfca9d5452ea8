"""`joulepace status` shows what a running controller knows."""

from pathlib import Path

import click

from joulepace.cli import options
from joulepace.cli.display import figure, learned_table, mhz, say, table
from joulepace.common.address import control_endpoint
from joulepace.wire.client import ask_status
from joulepace.wire.job_messages import JobStatus
from joulepace.wire.keys import load_identity
from joulepace.wire.status import NodeStatus, ServiceStatus, Status

MAX_CLUSTERS_SHOWN = 3


@click.command("status")
@options.controller
@click.option("--learned", is_flag=True, help="Also show the best frequency for each load.")
@options.keys
@options.insecure
@options.as_json
def command(address: str, learned: bool, keys: Path | None, insecure: bool, as_json: bool) -> None:
    """Show a controller's nodes, services and submitted runs."""
    endpoint = control_endpoint(address, has_keys=bool(keys), insecure=insecure)
    status = ask_status(endpoint, load_identity(keys) if keys else None)
    if as_json:
        options.print_json(status)
        return
    if status.nodes:
        headings = ["Node", "State", "MHz", "Busy", "Temp", "Power", "Energy", "Basis", "Workers"]
        table(headings, map(_node_row, status.nodes))
    else:
        say("No agent has joined yet.")
    with_rules = {node.service for node in status.nodes if node.follows_rule}
    for service in status.services:
        _show_service(service, service.name in with_rules)
        if learned and service.learned:
            learned_table(service.learned)
    if status.runs:
        table(
            ["Run", "State", "Particles", "Steps"],
            map(_run_row, status.runs),
        )
    _show_problems(status)


def _show_problems(status: Status) -> None:
    for run in status.runs:
        if run.problem:
            say(f"! run {run.id}: {run.problem}")
    owners: list[NodeStatus | ServiceStatus] = [*status.nodes, *status.services]
    for owner in owners:
        for problem in owner.problems:
            say(f"! {owner.name}: {problem}")
    for problem in status.problems:
        say(f"! {problem}")
    if counts := status.dropped_messages:
        say("! dropped messages: " + ", ".join(f"{count} {why}" for why, count in counts.items()))


def _node_row(node: NodeStatus) -> list[str]:
    gap = f" ({node.gap_s:.0f} s missing)" if node.gap_s and node.gap_s >= 1 else ""
    return [
        node.name,
        _node_state(node),
        _per_cluster([mhz(khz) for khz in node.freqs_khz]),
        _per_cluster([figure(share, ".0%") for share in node.utilisation]),
        figure(node.temperature_c, unit=" C"),
        figure(node.power_w, ".2f", " W"),
        figure(node.energy_j, unit=" J") + gap,
        node.basis or "-",
        f"{node.workers_lent} of {node.workers} lent" if node.workers else "-",
    ]


def _node_state(node: NodeStatus) -> str:
    if node.throttled:
        return "throttled"
    if node.leased:
        return "governed"
    return "online" if node.online else "offline"


def _run_row(run: JobStatus) -> list[object]:
    return [run.id, run.state, run.particles, f"{run.steps_done} of {run.steps}"]


def _per_cluster(cells: list[str]) -> str:
    """Join the first few cells, since a server can have a cluster for every CPU."""
    if len(cells) > MAX_CLUSTERS_SHOWN:
        cells = [*cells[:MAX_CLUSTERS_SHOWN], "..."]
    return "/".join(cells) or "-"


def _show_service(service: ServiceStatus, has_rules: bool) -> None:
    speed = f" at {mhz(service.freq_khz)} MHz" if service.freq_khz and not has_rules else ""
    say(f"{service.name} ({service.policy}): {service.mode}{speed}: {service.reason}")
    latency = figure(service.latency_ms, unit=" ms")
    traffic = f"{figure(service.requests)} requests, load {figure(service.load)}"
    say(f"  last interval: {service.statistic} {latency} of {service.target_ms:g} ms, {traffic}")
    for node, phase in service.parked.items():
        say(f"  parked: {node} ({phase})")
    qsr = figure(service.qsr, ".1%")
    say(f"  {service.intervals} intervals; target met in {qsr} of the busy ones\n")
