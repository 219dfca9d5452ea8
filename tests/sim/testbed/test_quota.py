"""A quota writes and reads the cgroup files of both versions, which are ordinary files here."""

import pytest

from joulepace import board_configs
from joulepace.hal.power_model import cluster_power_w
from joulepace.sim.testbed.mock_fleet import BOARD, write_one_core_board
from joulepace.sim.testbed.quota import Quota

from support.sysfs import put


def test_version_2(tmp_path):
    for name in ("cgroup.controllers", "ours/cpu.max", "ours/cgroup.procs"):
        put(tmp_path / name, "")
    put(tmp_path / "ours/cpu.stat", "usage_usec 2500000\nuser_usec 7")
    quota = Quota(tmp_path, "ours")
    quota.limit(0.3)
    quota.add(42)
    assert (tmp_path / "ours/cpu.max").read_text() == "3000 10000\n"
    assert ((tmp_path / "ours/cgroup.procs").read_text(), quota.used_s()) == ("42\n", 2.5)


@pytest.mark.parametrize("one_hierarchy", [False, True])
def test_version_1(tmp_path, one_hierarchy):
    for name in ("cpu.cfs_period_us", "cpu.cfs_quota_us"):
        put(tmp_path / "cpu/ours" / name, "")
    if one_hierarchy:
        (tmp_path / "cpuacct").symlink_to("cpu")
    put(tmp_path / "cpuacct/ours/cpuacct.usage", 2_500_000_000)
    quota = Quota(tmp_path, "ours")
    quota.limit(0.01)
    assert (tmp_path / "cpu/ours/cpu.cfs_quota_us").read_text() == "1000\n"
    assert (len(quota.folders), quota.used_s()) == (1 if one_hierarchy else 2, 2.5)


def test_only_the_cgroups_own_runnable_threads_count(tmp_path):
    put(tmp_path / "cpu/ours/tasks", "1\n2\n3\n4")
    for thread, stat in {
        1: "(php) R 0",
        2: "(a) R b) S 0",
        3: "(db) R 0",
        5: "(other) R 0",
    }.items():
        put(tmp_path / f"proc/{thread}/task/{thread}/stat", f"{thread} {stat}")
    assert Quota(tmp_path, "ours").runnable(tmp_path / "proc") == 2


def test_the_one_core_of_a_real_workload_draws_the_power_of_the_big_cluster(tmp_path):
    little, big = board_configs.load(BOARD).cluster
    own_little, own_big = board_configs.load(write_one_core_board(tmp_path)).cluster
    assert (own_little, len(own_big.cpus), own_big.actions_mhz) == (little, 1, big.actions_mhz)
    assert cluster_power_w(own_big, 1_400_000, 0.5) == pytest.approx(
        cluster_power_w(big, 1_400_000, 0.5)
    )
