"""Measures the agent's CPU and memory, on an Odroid XU3's kernel files as ordinary files."""

import contextlib
import http.client
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from deployment import JOULEPACE, Deployment, deployed
from usage import cpu_s, forks_of, heading, private_mb, resident_mb, spread

from joulepace import board_configs
from joulepace.hal import linux
from joulepace.sim.testbed.processes import find_program, free_port

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.sysfs import RAILS_UW, Tree, put

SENSOR_PERIOD_MS = 33
WARM_UP_S = 3
PERIODS = 12
EXPORTER = "prometheus-node-exporter"
# The exporter collects only what the agent reports too.
COLLECTORS = ("cpu", "cpufreq", "hwmon", "thermal_zone")


def odroid(root: Path) -> Tree:
    """Make the files of an XU3 that both the agent and the exporter can read."""
    tree = Tree(root)
    for path in root.glob("sys/class/hwmon/*/update_interval"):
        put(path, SENSOR_PERIOD_MS)
    # The exporter does not do without these.
    for zone in root.glob("sys/class/thermal/*"):
        put(zone / "policy", "step_wise")
    rails = linux.open_board(root, board_configs.load("odroid-xu3")).rails
    assert [round(1000 * rail.period_s) for rail in rails] == [SENSOR_PERIOD_MS] * len(RAILS_UW)
    return tree


@contextlib.contextmanager
def exporter(site: Deployment, root: Path) -> Iterator[tuple[int, Callable[[], str]]]:
    """Start the node exporter, and yield its process id and a function that scrapes it.

    It runs at its cheapest: one connection, no gzip and no TLS.
    """
    port = free_port()
    words = [f"--web.listen-address=127.0.0.1:{port}", "--web.disable-exporter-metrics"]
    words += [f"--path.sysfs={root}/sys", f"--path.procfs={root}/proc"]
    words += [
        "--collector.disable-defaults",
        *(f"--collector.{collector}" for collector in COLLECTORS),
    ]
    pid = site.children.start("exporter", [find_program(EXPORTER, EXPORTER), *words])
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:

        def scrape() -> str:
            link.request("GET", "/metrics")
            return link.getresponse().read().decode()

        def listens() -> bool:
            with contextlib.suppress(ConnectionError):
                link.connect()
            return link.sock is not None

        site.children.wait_until(listens, EXPORTER)
        metrics = scrape()
        assert metrics.count("\nnode_hwmon_power_watt{") == len(RAILS_UW), metrics
        for collector in COLLECTORS:
            assert f'success{{collector="{collector}"}} 1' in metrics, metrics
        yield pid, scrape


def agent(seconds: int) -> None:
    """Print the cost of the agent beside that of the exporter, which runs at the same time.

    The agent has keys, and its lease is renewed every second.
    """
    period_s = max(1, seconds // PERIODS)
    with deployed(1) as site:
        tree = odroid(site.folder / "root")
        words = ["--controller", site.address, "--keys", *site.key_folders, "--root", tree.root]
        agent_pid = site.children.start("agent", [*JOULEPACE, "agent", *words, "--state-dir", "."])
        site.wait_until_leased()
        [watchdog_pid] = forks_of(agent_pid)
        with exporter(site, tree.root) as (exporter_pid, scrape):

            def run(span_s: int) -> dict[str, tuple[float, float, float]]:
                for _ in range(span_s):
                    time.sleep(1 - time.monotonic() % 1)
                    tree.run(1, busy_share=0.5)
                    scrape()
                return {
                    "agent and watchdog": (
                        time.monotonic(),
                        cpu_s(agent_pid) + cpu_s(watchdog_pid),
                        resident_mb(agent_pid) + private_mb(watchdog_pid),
                    ),
                    f"`{EXPORTER}`": (
                        time.monotonic(),
                        cpu_s(exporter_pid),
                        resident_mb(exporter_pid),
                    ),
                }

            samples = [run(WARM_UP_S), *(run(period_s) for _ in range(PERIODS))]
        [node] = site.status().nodes
        assert node.leased
        assert node.energy_j
        outcome = f"Drop-outs: {site.drop_outs()}. Seconds without a reading: {node.gap_s:g}."
    heading(
        f"Over {PERIODS * period_s:,} s",
        *("CPU, % of a core", "Quartiles", "First and last twelfth"),
        *("Resident at the start, MB", "Halfway", "At the end", "Most"),
    )
    for name in samples[0]:
        own = [sample[name] for sample in samples]
        shares = [
            100 * (new[1] - old[1]) / (new[0] - old[0]) for old, new in itertools.pairwise(own)
        ]
        memory_mb = [mb for _, _, mb in own]
        shown_mb = memory_mb[0], memory_mb[PERIODS // 2], memory_mb[-1], max(memory_mb)
        cpu = f"{spread(shares, '.2f')} | {shares[0]:.2f}, {shares[-1]:.2f}"
        print(f"| {name} | {cpu} | {' | '.join(f'{mb:.2f}' for mb in shown_mb)} |")
    print(f"\n{outcome}", flush=True)
