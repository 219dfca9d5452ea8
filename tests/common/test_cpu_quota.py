import os

import pytest

from joulepace.common.cpu_quota import usable_cpus


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("5:cpuset:/x\n4:cpu,cpuacct:/x", {"cpu,cpuacct/x/cpu.cfs_quota_us": "-1"}, 64),
        # Docker shows the host's path, and mounts the container's own cgroup as the top.
        ("4:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_a_quota_anywhere_above_the_process_counts(tmp_path, monkeypatch, cgroup, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    if cgroup:
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/cgroup").write_text(f"{cgroup}\n")
    for name, text in files.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.with_name("cpu.cfs_period_us").write_text("100000\n")
    assert usable_cpus(tmp_path) == cpus
