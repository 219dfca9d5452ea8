"""Measures the agent's CPU and memory, on an Odroid XU3's kernel files as ordinary files."""

import contextlib
import http.client
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from deployment import JOULEPACE, Deployment, deployed
from usage import cpu_s, forks_of, heading, private_mb, resident_mb, spread

from joulepace import board_configs
from joulepace.hal import linux
from joulepace.sim.testbed.processes import ChildProcesses, find_program, free_port
from joulepace.wire import keys
from joulepace.wire.agent_messages import Orders
from joulepace.wire.sockets import Authenticator
from joulepace.wire.speed_rule import SpeedRule

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.orders import OrderGiver
from support.sysfs import RAILS_UW, Tree, add_policy, put

SENSOR_PERIOD_MS = 33
WARM_UP_S = 3
PERIODS = 12
EXPORTER = "prometheus-node-exporter"
# The exporter collects only what the agent reports too.
COLLECTORS = ("cpu", "cpufreq", "hwmon", "thermal_zone")
RULE = SpeedRule(600_000, 2_000_000, 200_000, knee_tasks=2, khz_per_task=200_000, period_s=0.02)
SERVER_CPUS = 128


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
                    "agent and watchdog": _usage(agent_pid, watchdog_pid),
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
    _print_costs(samples, period_s)
    print(f"\n{outcome}", flush=True)


def server(root: Path) -> Callable[[int], None]:
    """Make the files of a server with a policy for each CPU, and return what sets its tasks."""
    limits = {"cpuinfo_min_freq": 800_000, "cpuinfo_max_freq": 3_900_000}
    for cpu in range(SERVER_CPUS):
        add_policy(root, cpu, scaling_driver="intel_pstate", scaling_cur_freq=2_000_000, **limits)
    lines = "".join(f"cpu{cpu} 1 0 0 1 0 0 0 0 0 0\n" for cpu in range(SERVER_CPUS))
    head = f"{lines}intr{' 0' * 10_000}\n"
    return lambda tasks: put(root / "proc/stat", f"{head}procs_running {tasks}")


def agent_with_rule(seconds: int, is_server: bool = False) -> None:
    """Print the cost of an agent that follows a rule, with a new count of tasks in every period.

    A stand-in for the controller holds the rule still, and renews it every second over CURVE. The
    files are in memory, as the kernel's are.
    """
    period_s = max(1, seconds // PERIODS)
    rng = random.Random(0)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        root = folder / "root"
        set_runnable = server(root) if is_server else odroid(root).set_runnable
        set_runnable(0)
        keys.create_controller_key(folder / "keys")
        keys.issue(folder / "keys", "node", "agent", folder / "node")
        keyring = keys.Keyring(folder / "keys")
        address = f"tcp://127.0.0.1:{free_port()}"
        orders = Orders((RULE.ceiling_khz,) * (SERVER_CPUS if is_server else 2), 1.0, rule=RULE)
        giver = OrderGiver(address, orders, Authenticator(keyring.identity, keyring.find))
        stack.callback(giver.close)
        children = stack.enter_context(contextlib.closing(ChildProcesses(folder)))
        words = ["--controller", address, "--keys", "node", "--root", root, "--state-dir", "."]
        agent_pid = children.start("agent", [*JOULEPACE, "agent", *words])
        children.wait_until(lambda: bool(giver.reports), "the agent's first report")
        [watchdog_pid] = forks_of(agent_pid)

        def run(span_s: int) -> dict[str, tuple[float, float, float]]:
            until_s = time.monotonic() + span_s
            while time.monotonic() < until_s:
                time.sleep(RULE.period_s)
                set_runnable(rng.randrange(10))
            return {"agent and watchdog, with a rule": _usage(agent_pid, watchdog_pid)}

        samples = [run(WARM_UP_S), *(run(period_s) for _ in range(PERIODS))]
        reports = list(giver.reports)
    assert all(report.leased for report in reports)
    assert len({report.mean_khz for report in reports}) > 1
    _print_costs(samples, period_s)


def _usage(agent_pid: int, watchdog_pid: int) -> tuple[float, float, float]:
    """Return the time, and the CPU seconds and megabytes of an agent with its watchdog."""
    return (
        time.monotonic(),
        cpu_s(agent_pid) + cpu_s(watchdog_pid),
        resident_mb(agent_pid) + private_mb(watchdog_pid),
    )


def _print_costs(samples: list[dict[str, tuple[float, float, float]]], period_s: int) -> None:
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
