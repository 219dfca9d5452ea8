"""A session that keeps to a power limit, on a tree of files and with a scripted clock."""

import dataclasses
import json
import random

import pytest

from joulepace import board_configs
from joulepace.agent import stored_limit
from joulepace.agent.lease import Lease
from joulepace.agent.rule_follower import RuleFollower
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.session import Session
from joulepace.agent.stored_limit import StoredLimit, next_to_store
from joulepace.agent.topology import describe_clusters
from joulepace.hal import cpufreq_ceiling, linux
from joulepace.hal.board import ceiling_at
from joulepace.wire.agent_messages import Hello, Orders, Refused
from joulepace.wire.power_limit import PowerLimit
from joulepace.wire.power_limiter import NodeState
from joulepace.wire.speed_rule import SpeedRule

from support.session import FakeLink, parts_for
from support.sysfs import FREQS_KHZ, Tree, put

SPEC = board_configs.load("odroid-xu3")
TOPS = (1_400_000, 2_000_000)
RULE = SpeedRule(600_000, 2_000_000, 300_000, knee_tasks=2, khz_per_task=150_000)
CONTROLS = {
    "governor": Orders(None, 1.0),
    "pinned": Orders(TOPS, 1.0),
    "rule": Orders(TOPS, 1.0, rule=RULE),
}


def limited(max_w, control="governor", **fields):
    return dataclasses.replace(CONTROLS[control], limit=PowerLimit("site", max_w, **fields))


class BusyBoard:
    """A gauge on a busy board, which draws from 2 W to 10 W as its big cluster's files say."""

    refresh_s = 0.0
    lowest_speed = 0.1

    def __init__(self, tree):
        self.tree = tree
        self.has_sensor = True

    def power_w(self):
        return 2 + 8 * self.speed() ** 2

    def speed(self):
        khz = int(self.tree.read(4, "scaling_max_freq"))
        if self.tree.read(4, "scaling_governor") == "userspace":
            khz = min(khz, int(self.tree.read(4, "scaling_setspeed")))
        return khz / TOPS[1]

    def take(self, span_s, has_batch):
        power_w = self.power_w() if self.has_sensor else None
        return NodeState(power_w, 1.0, self.speed(), has_batch, span_s)

    def restart(self):
        pass


class Node:
    def __init__(self, tree, state_dir):
        self.tree, self.state_dir = tree, state_dir
        state_dir.mkdir(exist_ok=True)
        board = linux.open_board(tree.root, SPEC)
        infos = describe_clusters(board, SPEC)
        self.follower = RuleFollower(board, infos, tree.root, has_thread=False)
        saved = SavedSettings.of_machine(tree.root, state_dir)
        lease = Lease(board.clusters, saved, follower=self.follower)
        self.gauge, self.link, self.now_s = BusyBoard(tree), FakeLink(), 0.0
        self.parts = parts_for(board, tree.root, state_dir, lease, gauge=self.gauge)
        hello = Hello("n", "seat", "run", board.name, board.basis, infos)
        self.session = Session(hello, self.link, self.parts, self.now_s)

    def run(self, seconds, orders=None):
        """Let time pass with orders each second, and return the mean power of its second half."""
        powers_w = []
        for step in range(4 * seconds):
            if orders and step % 4 == 0:
                self.session.on_message(orders, self.now_s)
            self.session.on_time(self.now_s)
            self.follower.loop.step(self.now_s - 1e6)
            powers_w.append(self.gauge.power_w())
            self.now_s += 0.25
        return sum(powers_w[2 * seconds :]) / (2 * seconds)

    def report(self):
        return self.session.report(self.now_s)


def maxima(tree):
    return tuple(int(tree.read(first, "scaling_max_freq")) for first in FREQS_KHZ)


@pytest.fixture(params=["cpufreq-dt", "intel_pstate"])
def tree(tmp_path, request, monkeypatch):
    """A board whose frequency is set by the `userspace` governor, or by its limits."""
    monkeypatch.setattr(cpufreq_ceiling, "SETTLING_S", 0)
    tree = Tree(tmp_path / "root", runnable=30)
    for first in FREQS_KHZ:
        put(tree.policy(first) / "scaling_driver", request.param)
    return tree


@pytest.fixture
def node(tree, tmp_path):
    return Node(tree, tmp_path / "state")


@pytest.mark.parametrize(
    ("share", "khz"), [(0, 200), (0.49, 200), (0.5, 600), (0.99, 600), (1, 1000)]
)
def test_a_ceiling_is_rounded_down(share, khz):
    assert ceiling_at((200, 600, 1000), share) == khz


@pytest.mark.parametrize("control", CONTROLS)
def test_the_limit_holds_under_every_control_until_it_is_lifted(node, tree, control):
    assert 4.6 < node.run(20, limited(5, control)) < 5.1
    report = node.report()
    assert (report.limit.max_w, report.limit.shed, report.problems) == (5, "frequency", ())
    assert maxima(tree)[0] < TOPS[0]
    assert report.cap_khz == (maxima(tree)[1] if control == "rule" else None)
    assert node.run(4, CONTROLS[control]) < 5.1
    assert node.run(2, dataclasses.replace(CONTROLS[control], lifts_limit=True)) == 10
    assert (node.report().limit, node.report().cap_khz) == (None, None)
    node.run(1, CONTROLS["governor"])
    assert (maxima(tree), tree.read(4, "scaling_min_freq")) == (TOPS, "200000")
    assert not list(node.state_dir.iterdir())


def test_a_loose_limit_costs_nothing_and_a_cut_is_met_in_seconds(node, tree):
    node.session.on_message(limited(20), 0.0)
    assert maxima(tree) == TOPS
    assert node.run(10, limited(20)) == 10
    assert node.run(6, limited(4)) < 4.1


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize("last", [None, Refused("go away"), Orders(None, 1.0)])
def test_the_limit_outlasts_the_lease(node, tree, control, last):
    node.run(2, CONTROLS[control])
    node.run(5, limited(5, control))
    node.run(1, last)
    assert 4.6 < node.run(30) < 5.1
    assert (tree.governors(), tree.read(4, "scaling_min_freq")) == (["ondemand"] * 2, "200000")
    assert "without a controller" in node.report().problems[0]


def test_a_lost_sensor_gives_the_safe_ceiling(node):
    node.run(10, limited(5))
    node.gauge.has_sensor = False
    assert node.run(4, limited(5)) <= 5
    assert node.report().limit.is_blind
    assert "no power reading" in node.report().problems[0]
    node.gauge.has_sensor = True
    assert node.run(20, limited(5)) > 4.6
    assert not node.report().problems


def test_a_meter_elsewhere_wins_and_is_lost_with_the_orders(node, tree, tmp_path):
    assert node.run(10, limited(5, metered_w=3.0)) == 10
    assert node.run(20, limited(5, metered_w=9.0)) < 2.1
    assert not node.report().limit.is_blind
    node.run(5)
    assert node.report().limit.is_blind
    restarted = Node(tree, tmp_path / "state")
    restarted.run(3)
    assert restarted.report().limit.is_blind


@pytest.mark.parametrize("control", CONTROLS)
def test_the_users_lower_maximum_is_never_raised(node, tree, control):
    put(tree.policy(4) / "scaling_max_freq", 900_000)
    for max_w in (20, 2.5, 20):
        for _ in range(8):
            node.run(1, limited(max_w, control))
            assert maxima(tree)[1] <= 900_000
    node.run(1, Orders(None, 1.0, lifts_limit=True))
    assert maxima(tree) == (TOPS[0], 900_000)


def test_a_maximum_that_the_user_sets_meanwhile_is_kept_within_the_ceiling(node, tree):
    node.run(5, limited(1))
    put(tree.policy(4) / "scaling_max_freq", TOPS[1])
    node.run(2, limited(1))
    assert maxima(tree)[1] == 200_000
    node.run(10, limited(20))
    put(tree.policy(4) / "scaling_max_freq", 700_000)
    node.run(5, limited(2.5))
    node.run(1, Orders(None, 1.0, lifts_limit=True))
    assert maxima(tree)[1] == 700_000


@pytest.mark.parametrize("how", ["restart", "reboot", "another folder"])
def test_the_limit_applies_from_the_next_start(node, tree, tmp_path, how):
    node.run(10, limited(5, "governor" if how == "reboot" else "pinned"))
    if how == "reboot":
        put(tree.root / "proc/sys/kernel/random/boot_id", "second-boot")
        for first, top_khz in zip(FREQS_KHZ, TOPS, strict=True):
            put(tree.policy(first) / "scaling_max_freq", top_khz)
    node = Node(tree, tmp_path / ("other" if how == "another folder" else "state"))
    assert node.gauge.power_w() <= 5
    assert 4.4 < node.run(20) < 5
    node.run(1, Orders(None, 1.0, lifts_limit=True))
    assert (maxima(tree), list(tmp_path.glob("*/limit.json"))) == (TOPS, [])


def test_a_damaged_file_holds_the_lowest_frequency_and_is_left_alone(tree, tmp_path):
    put(tmp_path / "state/limit.json", "{")
    node = Node(tree, tmp_path / "state")
    node.run(3)
    assert maxima(tree) == (200_000, 200_000)
    assert "limit.json: damaged" in node.report().problems[0]
    assert (tmp_path / "state/limit.json").read_text() == "{\n"
    node.run(70, limited(5))
    assert json.loads((tmp_path / "state/limit.json").read_text())["max_w"] == 4.75


def test_a_full_disk_does_not_stop_the_limit(node, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(stored_limit, "save_record", fail)
    monkeypatch.setattr(SavedSettings, "store", fail)
    assert node.run(20, limited(5)) < 5.1
    assert "would not outlast a restart" in node.report().problems[0]


def test_the_file_is_seldom_written_and_never_above_the_limit():
    rng, stored, stored_s, writes = random.Random(0), None, 0, 0
    for now_s in range(3600):
        current = StoredLimit("site", rng.uniform(4, 6), rng.choice([0.4, 0.45]))
        if record := next_to_store(stored, current, now_s - stored_s):
            stored, stored_s, writes = record, now_s, writes + 1
        assert stored.max_w <= current.max_w
        assert stored.safe_speed_share <= current.safe_speed_share
    assert writes < 5 * 60
    assert next_to_store(stored, StoredLimit("site", 50, 1), 59) is None
    assert next_to_store(stored, StoredLimit("site", 50, 1), 60) == StoredLimit("site", 47.5, 1)


def test_only_a_cut_is_answered_at_once(node):
    counts = []
    for step, max_w in enumerate([5, 6, 6, 5.5, 7]):
        node.session.on_message(limited(max_w), 0.01 * step)
        node.session.on_time(0.01 * step)
        counts.append(len(node.link.sent))
    assert counts == [1, 1, 1, 2, 2]


def test_nodes_that_stay_off_are_named_once(node, caplog):
    node.run(2, Orders(None, 1.0, off_nodes=("pi-1", "pi-2")))
    assert "pi-1" not in caplog.text
    node.run(30)
    assert caplog.text.count("pi-1, pi-2; they stay off until it is back") == 1


def test_cgroups_are_reported(node, tree):
    orders = Orders(None, 1.0, cgroups=("web", "gone"))
    for usage_usec in (0, 1_500_000):
        put(tree.root / "sys/fs/cgroup/web/cpu.stat", f"usage_usec {usage_usec}\nuser_usec 1")
        node.run(1, orders)
    assert node.link.sent[-1].cgroup_cores == {"web": 1.5}
    assert "the cgroup gone" in node.link.sent[-1].problems[0]
