"""A lease that follows a rule, with the compiled loop stepped on a clock of the test's own."""

import contextlib
import dataclasses
import os
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from joulepace import board_configs
from joulepace.agent.lease import Lease
from joulepace.agent.rule_follower import RuleFollower, rule_obstacle
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.topology import describe_clusters
from joulepace.hal import linux
from joulepace.hal.board import round_up
from joulepace.hal.mock import open_mock_board
from joulepace.hal.power_model import cluster_power_w
from joulepace.hal.spec import BoardSpec
from joulepace.wire.speed_rule import RunQueue, SpeedRule
from joulepace.wire.timeouts import Timeouts

from support.sysfs import FREQS_KHZ, Tree, add_policy, put

RULE = SpeedRule(600_000, 1_800_000, 300_000, knee_tasks=2, khz_per_task=150_000, period_s=0.02)
XU3, XU4 = board_configs.load("odroid-xu3"), board_configs.load("odroid-xu4")
LONG = Timeouts(silence_s=600)
LIMITS = ("scaling_min_freq", "scaling_max_freq")


class Node:
    """A board under a lease. Its clock lies in the past, so only the real one ends the lease."""

    def __init__(self, root, spec, board=None):
        self.root = root
        self.board = board or linux.open_board(root, spec)
        self.infos = describe_clusters(self.board, spec)
        self.follower = RuleFollower(self.board, self.infos, root, has_thread=False)
        saved = SavedSettings(root / "lease.json", "boot")
        self.lease = Lease(self.board.clusters, saved, follower=self.follower)
        self.now_s = -1e6

    def hold(self, rule=RULE, allowed_khz=None, timeouts=LONG):
        tops_khz = [cluster.freqs_khz[-1] for cluster in self.board.clusters]
        self.lease.hold(tops_khz, timeouts, rule, allowed_khz)

    def step(self, span_s=10.0):
        """Take one look. The default span is so long that slowing down never has to wait."""
        self.now_s += span_s
        self.follower.loop.step(self.now_s)


class Odroid(Node):
    def __init__(self, root, board="xu3", driver=None):
        self.tree = Tree(root, board, runnable=0)
        for first_cpu in FREQS_KHZ if driver else ():
            put(self.tree.policy(first_cpu) / "scaling_driver", driver)
        super().__init__(root, XU3 if board == "xu3" else XU4)
        self.speed_file = self.tree.policy(4) / "scaling_setspeed"

    def mhz(self, first_cpu=4):
        return int(self.tree.read(first_cpu, "scaling_setspeed")) // 1000

    def mhz_with(self, tasks, span_s=10.0):
        self.tree.set_runnable(tasks)
        self.step(span_s)
        return self.mhz()

    def limits_mhz(self):
        return [int(self.tree.read(4, name)) // 1000 for name in LIMITS]


@pytest.fixture
def node(tmp_path):
    node = Odroid(tmp_path)
    node.hold()
    return node


def plain_rule(rule, counts):
    smoothed = 0.0
    for count in counts:
        tasks = max(count - rule.background_tasks, 0)
        smoothed += (rule.rise_share if tasks > smoothed else rule.fall_share) * (tasks - smoothed)
        queued = max(smoothed - rule.knee_tasks, 0)
        busy_khz = min(rule.floor_khz + rule.khz_per_task * queued, rule.ceiling_khz)
        yield rule.idle_khz if tasks == 0 and smoothed < 1 else busy_khz


@st.composite
def rules(draw):
    idle, floor, ceiling = sorted(draw(st.tuples(*[st.integers(1, 2_500_000)] * 3)))
    tasks, share = st.floats(0, 6), st.floats(0.001, 1)
    slope = draw(st.floats(0, 5e5))
    knee, background = draw(tasks), draw(tasks)
    return SpeedRule(floor, ceiling, idle, knee, slope, 0.02, background, draw(share), draw(share))


@pytest.mark.slow
@settings(max_examples=20)
@given(
    rules(),
    st.none() | st.lists(st.integers(1, 2_500_000), min_size=1, max_size=5),
    st.lists(st.integers(0, 30), min_size=10, max_size=20),
)
def test_the_loop_agrees_with_a_plain_statement_of_the_rule(rule, allowed_khz, counts):
    with tempfile.TemporaryDirectory() as folder:
        node = Odroid(Path(folder))
        for count, khz in zip(counts, plain_rule(rule, counts), strict=True):
            # A renewal loses nothing of the smoothed count.
            node.hold(rule, allowed_khz)
            node.mhz_with(count)
            expected = round_up(FREQS_KHZ[4], round_up(sorted(allowed_khz or FREQS_KHZ[4]), khz))
            assert node.speed_file.read_text() == f"{expected}\n"


def test_nothing_is_written_without_a_change_even_at_a_renewal(node):
    assert node.mhz_with(4) == 900
    os.utime(node.speed_file, (0, 0))
    node.hold()
    node.step()
    node.hold(dataclasses.replace(RULE, ceiling_khz=1_500_000))
    node.step()
    assert node.speed_file.stat().st_mtime == 0
    assert node.mhz_with(50) == 1500


def test_a_foreign_governor_is_replaced_at_a_renewal(node):
    node.mhz_with(4)
    put(node.tree.policy(4) / "scaling_governor", "performance")
    put(node.speed_file, "<unsupported>")
    node.hold()
    assert (node.tree.governors(), node.mhz()) == (["userspace"] * 2, 900)
    assert "another program" in node.lease.problems[0]


@pytest.mark.parametrize("ending", ["release", "pin", "deadline"])
def test_the_loop_writes_nothing_once_the_rule_has_ended(node, ending):
    node.mhz_with(4)
    if ending == "release":
        node.lease.release()
        assert node.tree.governors() == ["ondemand"] * 2
    elif ending == "pin":
        node.lease.hold((1_400_000, 700_000))
        assert node.mhz() == 700
    else:
        # The step's own time is within the lease, as if the process had been stopped in mid-step.
        node.hold(timeouts=Timeouts(0.02, 0.1))
        time.sleep(0.11)
    node.tree.set_runnable(20)
    before = node.tree.snapshot()
    node.step()
    assert node.tree.snapshot() == before
    assert ending == "deadline" or node.lease.take_rule_summary().run_queue is None


def test_the_summary_weights_the_frequency_by_the_tasks(node):
    node.mhz_with(0)
    assert node.lease.take_rule_summary() == (RunQueue(0, 0, 0, 0), 300_000, None, [])
    for count in (0, 0, 4, 4, 4, 4):
        node.mhz_with(count)
    summary = node.lease.take_rule_summary()
    assert summary.run_queue == RunQueue(16 / 6, 64 / 6, 0, 4)
    # The tasks came within a period that ran at the idle frequency.
    assert summary.mean_khz == round((2 * 300_000 + 12 * 900_000) / 14)
    assert node.lease.take_rule_summary()[:2] == (RunQueue(4, 16, 4, 4), 900_000)


@pytest.mark.parametrize("text", ["", "cpu0 1 2", "procs_running ", "procs_running 1"])
def test_a_half_written_file_changes_nothing(node, text):
    assert node.mhz_with(12) == 1800
    (node.root / "proc/stat").write_text(text)
    node.step()
    assert node.mhz() == 1800
    assert node.mhz_with(12) == 1800
    assert node.lease.take_rule_summary().problems == []


def test_a_file_that_is_replaced_or_long_or_unended_is_read(node):
    node.mhz_with(0)
    (node.root / "new").write_text(f"intr{' 0' * 100_000}\nprocs_running 4")
    (node.root / "new").replace(node.root / "proc/stat")
    node.step(0.02)
    node.step(0.02)
    assert node.mhz() == 900


@pytest.mark.parametrize("text", [None, "procs_running -1", "procs_running 1e9", "ctxt 4"])
def test_without_a_count_the_ceiling_runs_and_is_reported(node, text):
    node.mhz_with(0)
    node.lease.take_rule_summary()
    (node.root / "proc/stat").unlink()
    if text:
        put(node.root / "proc/stat", text)
    for _ in range(7):
        node.step(0.02)
    assert (node.mhz(0), node.mhz()) == (1400, 1800)
    summary = node.lease.take_rule_summary()
    assert summary.run_queue is None
    assert "cannot read procs_running" in summary.problems[0]
    assert node.mhz_with(0) == 300
    node.lease.take_rule_summary()
    assert node.lease.take_rule_summary().problems == []


def test_a_failed_write_is_reported_and_tried_again(node):
    node.mhz_with(0)
    node.speed_file.unlink()
    node.tree.set_runnable(4)
    node.step()
    for _ in range(2):
        assert f"cannot write to {node.speed_file}" in node.lease.take_rule_summary().problems[0]
    put(node.speed_file, 0)
    assert node.mhz_with(4) == 900
    node.speed_file.unlink()
    node.hold()
    assert (node.lease.held, node.tree.governors()[1]) == (False, "ondemand")


def test_little_cores_rest_until_they_have_work(node):
    def little_mhz(little_share, periods):
        for _ in range(periods):
            node.tree.run(0.02, 1.0, little_share)
            node.step(0.02)
        return node.mhz(0)

    assert little_mhz(0, 2) == 200
    assert little_mhz(0.5, 1) == 200
    assert little_mhz(1, 1) == 1400
    assert little_mhz(0, 1) == 1400
    little_mhz(0, 5)
    node.step()
    assert node.mhz(0) == 200


@pytest.mark.parametrize("driver", ["intel_pstate", "amd-pstate-epp"])
def test_the_limits_follow_within_the_users_own_and_come_back(tmp_path, driver):
    node = Odroid(tmp_path, driver=driver)
    put(node.tree.policy(4) / "scaling_min_freq", 500_000)
    put(node.tree.policy(4) / "scaling_max_freq", 1_250_000)
    node.hold()
    for tasks, mhz in [(0, 500), (4, 900), (30, 1250), (1, 600)]:
        node.tree.set_runnable(tasks)
        node.step()
        node.hold()
        assert node.limits_mhz() == [mhz, mhz]
    assert node.lease.take_rule_summary().cap_khz == 1_250_000
    node.lease.release()
    assert node.limits_mhz() == [500, 1250]


def test_a_cap_below_the_ceiling_is_reported_and_bounds_the_mean(node):
    node.mhz_with(30)
    for cap_khz, reported_khz, mean_khz in [(1_000_000, 1e6, 1e6), (1_900_000, None, 1.8e6)]:
        put(node.tree.policy(4) / "scaling_max_freq", cap_khz)
        node.hold()
        node.step()
        assert node.lease.take_rule_summary()[1:3] == (mean_khz, reported_khz)


@pytest.fixture
def server(tmp_path):
    for cpu in range(4):
        limits = {"cpuinfo_min_freq": 800_000, "cpuinfo_max_freq": 3_900_000}
        add_policy(tmp_path, cpu, scaling_driver="intel_pstate", **limits)
    put(tmp_path / "proc/stat", "procs_running 200")
    server = Node(tmp_path, BoardSpec())
    server.rule = dataclasses.replace(RULE, ceiling_khz=3_900_000)
    server.hold(server.rule)
    server.step()
    return server


def test_a_server_below_its_turbo_top_is_not_capped(server):
    for khz in (2_701_312, 2_699_087, 2_700_450):
        for cluster in server.board.clusters:
            put(cluster.folder / "scaling_cur_freq", khz)
        server.hold(server.rule)
        assert server.lease.take_rule_summary()[1:] == (3_900_000, None, [])
        assert server.lease.problems == []


def test_a_limit_that_shows_late_is_no_cap_but_one_that_stays_is(server):
    seen = []
    for shown_khz in (800_000, 3_900_000, 2_000_000, 2_000_000, 3_900_000):
        put(server.board.clusters[2].folder / "scaling_max_freq", shown_khz)
        server.hold(server.rule)
        seen.append(server.lease.take_rule_summary().cap_khz)
    assert seen == [None, None, None, 2_000_000, None]


def test_modelled_power_counts_work_at_the_frequency_that_it_ran_at(tmp_path):
    node = Odroid(tmp_path, "xu4")
    [a15] = [rail.source for rail in node.board.rails if rail.name == "a15"]
    node.hold()
    node.mhz_with(0)
    node.tree.run(10, busy_share=0)
    node.step(10)
    node.board.feeds[0].refresh(0)
    energy_j = 0
    for tasks in (30, 0, 4, 0, 0):
        khz = 1000 * node.mhz_with(tasks, 0)
        node.tree.run(0.02, busy_share=min(tasks, 1))
        node.step(0.02)
        energy_j += 0.02 * cluster_power_w(XU4.cluster_of([4]), khz, min(tasks, 1))
    node.board.feeds[0].refresh(0)
    assert a15.power_w == pytest.approx(energy_j / 0.1)


def test_a_governors_modelled_power_comes_from_the_kernels_statistics(tmp_path):
    node = Odroid(tmp_path, "xu4")
    [a15] = [rail.source for rail in node.board.rails if rail.name == "a15"]
    for low, high in [(100, 100), (175, 125)]:
        put(node.tree.policy(4) / "stats/time_in_state", f"200000 {low}\n2000000 {high}")
        node.tree.run(1, busy_share=0.5)
        node.board.feeds[0].refresh(0)
    low_w, high_w = (cluster_power_w(XU4.cluster_of([4]), khz, 0.5) for khz in (2e5, 2e6))
    assert a15.power_w == pytest.approx(0.75 * low_w + 0.25 * high_w)


def test_a_mock_follows_the_host_until_a_back_end_feeds_it(tmp_path):
    put(tmp_path / "proc/stat", "procs_running 4")
    node = Node(tmp_path, XU3, open_mock_board(XU3, tmp_path, tmp_path))
    little, big = node.board.clusters
    node.hold()
    node.step()
    assert big.current_khz() == 900_000
    big.set_runnable(30)
    node.step()
    assert (little.current_khz(), big.current_khz()) == (200_000, 1_800_000)
    little.set_runnable(1)
    big.throttle(1_000_000)
    node.hold()
    node.step()
    assert (little.current_khz(), big.current_khz()) == (1_400_000, 1_000_000)
    assert node.lease.take_rule_summary().cap_khz == 1_000_000


def test_on_the_real_proc_the_loop_does_not_count_itself(tmp_path):
    node = Odroid(tmp_path)
    assert node.board.runnable() == 0
    (tmp_path / "proc/stat").unlink()
    (tmp_path / "proc/stat").symlink_to("/proc/stat")
    node = Node(tmp_path, XU3)
    node.hold()

    def excess():
        node.step()
        counted = node.lease.take_rule_summary().run_queue.mean
        return int(Path("/proc/stat").read_text().split("procs_running")[1].split()[0]) - counted

    # Other programs come and go between the two readings, but mostly do not.
    excesses = [excess() for _ in range(51)]
    assert max(excesses, key=excesses.count) == 1


def test_a_rule_needs_a_count_and_a_steered_cluster(node):
    assert rule_obstacle(node.board, node.infos) is None
    assert "steered" in rule_obstacle(node.board, node.infos[:1])
    locked = dataclasses.replace(node.board, is_settable=False)
    assert "may not set" in rule_obstacle(locked, node.infos)
    node.tree.set_runnable(None)
    assert "procs_running" in rule_obstacle(node.board, node.infos)


def test_niced_work_is_reported_without_a_lease(tmp_path):
    telemetry = Telemetry(Odroid(tmp_path).board)
    put(tmp_path / "proc/stat", "\n".join(f"cpu{cpu} 10 30 0 160 0" for cpu in range(4, 8)))
    report = telemetry.report(leased=False, problems=[])
    assert (report.utilisation, report.niced) == ((None, 0.4), (None, 0.3))


def test_the_workers_runnable_threads_are_not_the_services_queue(tmp_path):
    node = Odroid(tmp_path)
    node.hold()
    paths = [tmp_path / f"thread-{number}" for number in range(3)]
    for path in paths:
        put(path, "7 (a) R (b) R 1 7 7")
    with contextlib.ExitStack() as stack:
        node.follower.leave_out([stack.enter_context(path.open()).fileno() for path in paths])
        assert [node.mhz_with(tasks) for tasks in (3, 2, 7)] == [300, 300, 900]
        put(paths[0], "7 (a) R (b) S 1 7 7")
        assert node.mhz_with(3) == 600
        queue = node.lease.take_rule_summary().run_queue
        assert (queue.least, queue.most) == (0, 4)
        node.follower.leave_out([])
    assert node.mhz_with(4) == 900
