"""The parts that hold workers back, and that read and use cgroups, on trees of files."""

import os
import pwd
import shutil
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest

from joulepace.agent import idle_group, lent_process
from joulepace.agent.batch_throttle import TURN_S, BatchThrottle
from joulepace.agent.cgroup_meter import CgroupMeter
from joulepace.agent.idle_group import NAME, IdleGroup
from joulepace.agent.worker_supervisor import WorkerSupervisor
from joulepace.agent.worker_tasks import WorkerTasks
from joulepace.wire import keys
from joulepace.wire.pool_messages import Loan, Offer
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS
from joulepace.worker.affinity import Affinity

from support.processes import eventually
from support.sysfs import put

AGENT = "system.slice/agent.service"
WEB = "system.slice/web.service"


@pytest.mark.parametrize("workers", [1, 3, 8])
@pytest.mark.parametrize("share", [0, 0.03, 0.37, 0.5, 0.98, 1])
def test_the_throttle_gives_the_share_and_spreads_it(workers, share):
    throttle, turns = BatchThrottle(), Counter()
    for turn in range(1000):
        running = throttle.choose(range(workers), share, turn * 1.001 * TURN_S)
        assert abs(len(running) - share * workers) < 1.01
        assert throttle.choose(range(workers), share, (turn + 0.5) * 1.001 * TURN_S) == running
        turns.update(running)
    for worker in range(workers):
        assert turns[worker] == pytest.approx(1000 * share, abs=3)


@pytest.mark.parametrize(
    ("file", "form", "per_s"),
    [
        (f"{WEB}/cpu.stat", "usage_usec {}\nuser_usec 5", 10**6),
        (f"cpu,cpuacct/{WEB}/cpuacct.usage", "{}", 10**9),
    ],
)
def test_a_cgroups_cores_survive_its_restart(tmp_path, file, form, per_s):
    meter, path = CgroupMeter(tmp_path), tmp_path / "sys/fs/cgroup" / file

    def cores_after(cpu_s, now_s):
        put(path, form.format(cpu_s * per_s))
        return meter.take([f"/{WEB}"], now_s)

    assert cores_after(100, 0) == ({}, [])
    assert cores_after(103, 2) == ({f"/{WEB}": 1.5}, [])
    assert cores_after(1, 4) == ({f"/{WEB}": 0.5}, [])
    path.parent.rename(path.parent.with_name("old"))
    assert cores_after(4, 6) == ({f"/{WEB}": 2}, [])
    shutil.rmtree(path.parent)
    cores, [problem] = meter.take([f"/{WEB}"], 8)
    assert (cores, WEB in problem) == ({}, True)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """The top of a cgroup tree, in which the agent and a service are siblings."""
    monkeypatch.setattr(idle_group, "PROC", tmp_path / "proc")
    put(tmp_path / "proc/sys/kernel/sched_autogroup_enabled", 1)
    put(tmp_path / "proc/self/cgroup", f"0::/{AGENT}")
    put(tmp_path / "proc/77/autogroup", "")
    for group in ("", "system.slice", AGENT, WEB):
        put(tmp_path / "sys/fs/cgroup" / group / "cgroup.procs", "")
    return tmp_path / "sys/fs/cgroup"


def prepared(root, may_write=True, services=(WEB,)):
    group = IdleGroup(root, None, may_write)
    group.prepare(services)
    assert group.add(77, [77])
    return group


def test_in_the_top_group_the_autogroup_is_lowered(cgroups, tmp_path):
    assert prepared(tmp_path).problem is None
    assert (tmp_path / "proc/77/autogroup").read_text() == "19"


@pytest.mark.parametrize("services", [(), (WEB,)])
def test_in_the_services_own_group_nothing_is_needed(cgroups, tmp_path, services):
    put(cgroups / "system.slice/cpu.weight", 100)
    assert prepared(tmp_path, services=services).problem is None
    assert not list(cgroups.rglob(NAME))
    assert (tmp_path / "proc/77/autogroup").read_text() == "\n"


@pytest.mark.parametrize("control", ["cpu.idle", "cpu.weight"])
def test_beside_the_service_the_workers_get_an_idle_cgroup(cgroups, tmp_path, control):
    for group in ("system.slice", AGENT, WEB):
        put(cgroups / group / "cpu.weight", 100)
    assert f"/{AGENT} has a share" in prepared(tmp_path, may_write=False).problem
    # The kernel would make these along with the folder.
    folder = cgroups / "system.slice" / NAME
    put(folder / control, 0)
    put(folder / "cgroup.procs", "")
    group = prepared(tmp_path)
    assert group.problem is None
    assert [(folder / name).read_text() for name in (control, "cgroup.procs")] == ["1\n", "77\n"]
    assert (cgroups / AGENT / "cpu.weight").read_text() == "100\n"
    group.remove(77, [77])
    assert (cgroups / AGENT / "cgroup.procs").read_text() == "77\n"


def test_a_unit_that_is_idle_already_will_do(cgroups, tmp_path):
    for group, weight in (("system.slice", 100), (AGENT, 1), (WEB, 100)):
        put(cgroups / group / "cpu.weight", weight)
    assert prepared(tmp_path, may_write=False).problem is None


def test_version_1_is_understood(cgroups, tmp_path):
    put(tmp_path / "proc/self/cgroup", f"3:cpu,cpuacct:/{AGENT}\n0::/")
    for group in ("", "system.slice", AGENT, WEB):
        put(cgroups / "cpu,cpuacct" / group / "cpu.shares", 1024)
    assert "cpu,cpuacct/system.slice" in prepared(tmp_path, may_write=False).problem


SPINNING_CHILD = "import os\nif os.fork(): os.wait()\nwhile True: pass"


def test_a_workers_children_are_found_and_their_time_is_counted():
    seen = []
    tasks = WorkerTasks(pwd.getpwuid(os.geteuid()), seen.append)
    with subprocess.Popen([sys.executable, "-c", SPINNING_CHILD], start_new_session=True) as worker:
        try:
            eventually(lambda: tasks.refresh([worker.pid]) or len(seen[-1]) == 2)
            tasks.take_cpu_s()
            eventually(lambda: tasks.take_cpu_s() > 0)
        finally:
            os.killpg(worker.pid, 9)
    tasks.refresh([])
    assert (seen[-1], tasks.take_cpu_s()) == ([], 0)


def test_the_agent_does_not_wait_for_an_idle_worker_to_die(monkeypatch):
    started = mock.create_autospec(lent_process.WorkerProcess)
    monkeypatch.setattr(lent_process, "WorkerProcess", started)
    process = started.return_value
    process.pid, process.exit_reason.return_value = 1 << 30, None
    affinity = mock.create_autospec(Affinity, instance=True)
    supervisor = WorkerSupervisor([affinity], "n", "127.0.0.1", has_keys=True, user=None)
    supervisor.set_manner(is_idle=True, needs_relay=False, replacement_s=0.0)
    key = keys.new_identity("a", "client")
    loan = Loan(Offer("id", None, 1, key.public, key.public, key.secret), workers=1)
    supervisor.assign([loan], DEFAULT_TIMEOUTS, 0.0)
    supervisor.poll(0.0)
    supervisor.assign([], DEFAULT_TIMEOUTS, 0.0)
    supervisor.poll(1000.0)
    process.kill.assert_called_once_with(0.0)
    process.exit_reason.return_value = "by SIGKILL"
    supervisor.poll(1001.0)
    assert process.kill.call_count == 2
