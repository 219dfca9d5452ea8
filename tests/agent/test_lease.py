"""The lease, and the session that renews it and lets it lapse."""

import json
from unittest import mock

import pytest

from joulepace import InputError, board_configs
from joulepace.agent import lent_process
from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.session import Session
from joulepace.agent.topology import describe_clusters
from joulepace.agent.worker_supervisor import WorkerSupervisor
from joulepace.hal import cpufreq, linux
from joulepace.wire import keys
from joulepace.wire.agent_messages import Hello, Orders, Refused, Rejoin, Report
from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import Loan, Offer
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.timeouts import Timeouts
from joulepace.worker.affinity import Affinity
from joulepace.worker.config import WorkerConfig

from support.session import FakeLink, parts_for
from support.sysfs import Tree, put

SLOW = (1_400_000, 600_000)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lease.json"


def start(tree, path, boot_id="first"):
    lease = Lease(cpufreq.find_clusters(tree.root), SavedSettings(path, boot_id))
    lease.recover()
    return lease


def test_renewals_never_replace_the_original(tree, path):
    lease = start(tree, path)
    lease.hold(SLOW)
    lease.hold((1_400_000, 800_000))
    assert json.loads(path.read_text()) == {
        "format": 1,
        "boot_id": "first",
        "clusters": {cpu: {"scaling_governor": "ondemand"} for cpu in ("cpu0", "cpu4")},
    }
    lease.release()
    assert tree.governors() == ["ondemand", "ondemand"]
    assert not path.exists()


def test_nothing_is_written_unless_the_original_is_on_disk(tree, tmp_path):
    before = tree.snapshot()
    lease = start(tree, tmp_path / "no such folder/lease.json")
    lease.hold(SLOW)
    assert tree.snapshot() == before
    assert not lease.held
    assert "no frequency is set without it" in lease.problems[0]


def test_a_cluster_that_cannot_be_set_keeps_its_governor_and_the_lease_is_not_held(tree, path):
    lease = start(tree, path)
    (tree.policy(4) / "scaling_setspeed").unlink()
    # It opens, and then refuses the write, as a sysfs file does.
    (tree.policy(4) / "scaling_setspeed").symlink_to("/dev/full")
    lease.hold(SLOW)
    assert (lease.held, tree.read(4, "scaling_governor")) == (False, "ondemand")
    assert "cannot write 600000" in lease.problems[0]


def test_each_lease_saves_the_settings_of_its_own_time(tree, path):
    lease = start(tree, path)
    lease.hold(SLOW)
    lease.release()
    put(tree.policy(4) / "scaling_governor", "schedutil")
    lease.hold(SLOW)
    lease.release()
    assert tree.governors() == ["ondemand", "schedutil"]


def test_settings_from_before_a_reboot_are_not_imposed(tree, path):
    start(tree, path).hold(SLOW)
    for first in (0, 4):
        put(tree.policy(first) / "scaling_governor", "schedutil")
    start(tree, path, boot_id="second")
    assert tree.governors() == ["schedutil", "schedutil"]
    assert not path.exists()


def test_what_cannot_be_restored_stays_pending(tree, path):
    start(tree, path).hold(SLOW)
    cpus = tree.policy(4) / "related_cpus"
    cpus.rename(cpus.with_name("hidden"))
    assert "cpu4 is not restored" in start(tree, path).problems[0]
    assert tree.governors() == ["ondemand", "userspace"]
    cpus.with_name("hidden").rename(cpus)
    assert not start(tree, path).needs_restore
    assert tree.governors() == ["ondemand", "ondemand"]


@pytest.mark.parametrize("text", ["", "{", '{"format": 2}', '{"format": 1, "clusters": 3}', "[]"])
def test_a_damaged_or_newer_file_is_refused_and_kept(tree, path, text):
    path.write_text(text)
    with pytest.raises(InputError, match="original settings"):
        start(tree, path)
    assert path.read_text() == text


@pytest.fixture
def link():
    return FakeLink()


@pytest.fixture
def session(tree, path, link):
    spec = board_configs.load("odroid-xu3")
    board = linux.open_board(tree.root, spec)
    hello = Hello("n", "seat", "run", board.name, board.basis, describe_clusters(board, spec))
    parts = parts_for(board, tree.root, path.parent, start(tree, path))
    session = Session(hello, link, parts, now_s=0.0)
    session.on_time(0.0)
    session.on_message(Orders(SLOW, 1.0), 0.5)
    session.on_time(0.5)
    return session


def test_a_worker_is_started_with_the_ordered_timeouts(tree, path, link, monkeypatch):
    process = mock.create_autospec(lent_process.WorkerProcess)
    process.return_value.pid = 1 << 30
    monkeypatch.setattr(lent_process, "WorkerProcess", process)
    affinity = mock.create_autospec(Affinity, instance=True)
    supervisor = WorkerSupervisor([affinity], "n", "127.0.0.1", has_keys=True, user=None)
    board = linux.open_board(tree.root, board_configs.load("odroid-xu3"))
    hello = Hello("n", "seat", "run", board.name, board.basis, ())
    parts = parts_for(board, tree.root, path.parent, start(tree, path), supervisor)
    session = Session(hello, link, parts, now_s=0.0)
    key = keys.new_identity("a", "client")
    loan = Loan(Offer("id", None, 1, key.public, key.public, key.secret), workers=1)
    timeouts = Timeouts(heartbeat_s=0.5, silence_s=30.0)
    session.on_message(Orders(None, 1.0, (loan,), timeouts), 0.5)
    session.on_time(0.5)
    assert decode(process.call_args.kwargs["config"], [WorkerConfig]).timeouts == timeouts
    parts.batch.close()


def test_orders_are_applied_and_reported_at_once(session, link, tree):
    assert [type(message) for message in link.sent] == [Hello, Report]
    assert link.sent[1].leased
    assert tree.read(4, "scaling_setspeed") == "600000"


def test_silence_ends_the_lease_within_ten_seconds(session, link, tree):
    now_s = 0.5
    while tree.governors() != ["ondemand", "ondemand"]:
        due_s = session.on_time(now_s)
        assert now_s < 10
        now_s = due_s
    assert now_s > 5
    assert link.rebuilt == 1
    assert isinstance(link.sent[-1], Hello)


@pytest.mark.parametrize("message", [Rejoin(), Orders((600_000,), 1.0)])
def test_only_valid_orders_renew_the_lease(session, tree, message):
    for now_s in range(1, 10):
        session.on_message(message, now_s)
        session.on_time(now_s)
    assert tree.governors() == ["ondemand", "ondemand"]


def test_orders_that_have_waited_through_a_freeze_are_ignored(session, link, tree):
    session.on_message(Orders(SLOW, 1.0), 30.0)
    session.on_time(30.0)
    assert (tree.governors(), link.rebuilt) == (["ondemand", "ondemand"], 1)
    session.on_message(Orders(SLOW, 1.0), 30.1)
    assert tree.governors() == ["userspace", "userspace"]


def test_renewed_orders_keep_the_lease(session, link, tree):
    for now_s in range(1, 60):
        session.on_message(Orders(SLOW, 1.0), now_s)
        session.on_time(now_s)
    assert tree.governors() == ["userspace", "userspace"]
    assert link.rebuilt == 0


@pytest.mark.parametrize(("pace_s", "period_s"), [(None, 1.0), (2.0, 2.0), (60.0, 3.0)])
def test_a_pace_spaces_the_reports_within_half_the_silence(session, pace_s, period_s):
    session.on_message(Orders(SLOW, 1.0, pace_s=pace_s), 1.5)
    assert session.on_time(1.5) == pytest.approx(1.5 + period_s)


@pytest.mark.parametrize(("pace_s", "answers"), [(None, [1, 1, 1]), (2.0, [1, 0, 1])])
def test_a_paced_agent_answers_all_but_a_change_of_rule(session, link, pace_s, answers):
    rules = [SpeedRule(khz, 2_000_000, 200_000, 4.0, 1e5) for khz in (600_000, 800_000)]
    for rule, expected in zip([*rules, None], answers, strict=True):
        link.sent.clear()
        session.on_message(Orders(SLOW, 1.0, rule=rule, pace_s=pace_s), 0.6)
        session.on_time(0.6)
        assert len(link.sent) == expected


@pytest.mark.parametrize("message", [Orders(None, 1.0), Refused("go away")])
def test_a_release_or_a_refusal_restores_at_once(session, tree, message):
    session.on_message(message, 0.6)
    assert tree.governors() == ["ondemand", "ondemand"]


@pytest.mark.parametrize("timeouts", [Timeouts(0.02, 0.1), Timeouts(0.2, 2), Timeouts(1, 600)])
def test_the_lease_lapses_within_a_heartbeat_of_the_ordered_silence(session, link, tree, timeouts):
    session.on_message(Orders(SLOW, 1.0, timeouts=timeouts), 1.0)
    now_s = 1.0
    while True:
        due_s = session.on_time(now_s)
        # Reports, and the `Hello`s that follow the lapse, keep to the ordered heartbeat.
        assert due_s - now_s == pytest.approx(timeouts.heartbeat_s)
        if tree.governors() == ["ondemand", "ondemand"]:
            break
        now_s = due_s
        assert now_s - 1.0 <= timeouts.silence_s + 1.001 * timeouts.heartbeat_s
    assert now_s - 1.0 >= timeouts.silence_s
    assert (link.rebuilt, type(link.sent[-1])) == (1, Hello)


def test_invalid_orders_cannot_lengthen_the_lease(session, tree):
    session.on_message(Orders((600_000,), 1.0, timeouts=Timeouts(1, 600)), 1.0)
    session.on_time(6.5)
    assert tree.governors() == ["ondemand", "ondemand"]
