"""A quota writes and reads the cgroup files of both versions, which are ordinary files here."""

import pytest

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
