"""This benchmark measures the controller's CPU time and memory with many agents."""

import contextlib
import itertools
import resource
import sys
import time

import simulated_agents
from deployment import deployed
from usage import cpu_s, heading, resident_mb, spread

FLEETS = (100, 1000)
# Each stretch holds two of the service's samples, and all together hold two of its intervals.
STRETCH_S = 4
STRETCHES = 10


def controller() -> None:
    """Run one controller for each fleet, all at once. Each fleet is one governed service."""
    # A simulated agent takes two descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        sites = [stack.enter_context(deployed(nodes)) for nodes in FLEETS]
        for site in sites:
            words = [sys.executable, simulated_agents.__file__, site.address, *site.key_folders]
            site.children.start("agents", words)
        for site in sites:
            site.wait_until_leased()
        # Each mark is a time, followed by the CPU time of each controller.
        marks = []
        for _ in range(STRETCHES + 1):
            time.sleep(STRETCH_S)
            marks.append([time.monotonic(), *(cpu_s(site.pid) for site in sites)])
        shares = [
            [
                100 * (new[column] - old[column]) / (new[0] - old[0])
                for old, new in itertools.pairwise(marks)
            ]
            for column in range(1, len(sites) + 1)
        ]
        heading(
            *("Agents", "CPU, % of a core", "Quartiles", f"Over {FLEETS[0]} agents", "Quartiles"),
            *("Resident, MB", "Drop-outs", "Lapsed leases"),
        )
        for site, own in zip(sites, shares, strict=True):
            site.children.check()
            held_mb = resident_mb(site.pid)
            status = site.status()
            assert all(node.leased and node.energy_j for node in status.nodes)
            assert not status.dropped_messages, status.dropped_messages
            ratios = [ours / base for ours, base in zip(own, shares[0], strict=True)]
            lapses = (site.folder / "agents.log").read_text().count(simulated_agents.LAPSED)
            print(
                f"| {len(site.key_folders):,} | {spread(own, '.1f')} | {spread(ratios, '.1f')} "
                f"| {held_mb:.0f} | {site.drop_outs()} | {lapses} |",
                flush=True,
            )
