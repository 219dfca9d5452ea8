"""Every cpufreq driver. Odd values are as users of other tools have reported them."""

import os
import shutil
import subprocess

import pytest

from joulepace import board_configs
from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.hal import cpufreq, linux
from joulepace.hal.sysfs import HardwareError

from support.cpufreq_kernel import MAX, MIN, Kernel
from support.processes import program_or_skip
from support.sysfs import Tree, add_policy, put
from support.unprivileged import NOBODY, as_nobody

RANGE = {"cpuinfo_min_freq": 800_000, "cpuinfo_max_freq": 2_000_000}
FREE = {MIN: 800_000, MAX: 2_000_000}


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def big(tree):
    return cpufreq.find_clusters(tree.root)[1]


def lease_of(root, state=None):
    lease = Lease(
        cpufreq.find_clusters(root), SavedSettings((state or root) / "lease.json", "boot")
    )
    lease.recover()
    return lease


def read(folder, name):
    return (folder / name).read_text().strip()


@pytest.mark.parametrize(
    ("files", "freqs_mhz"),
    [
        ({"scaling_available_frequencies": "2300000 1700000 1400000 "}, [1400, 1700, 2300]),
        (
            {
                "scaling_available_frequencies": "240000 400000 600000 800000 1008000 1080000 "
                "1188000 1296000 ",
                "scaling_boost_frequencies": "1350000 1404000 1458000 1512000 1600000 1700000 ",
                "cpuinfo_max_freq": 1_700_000,
                "cpuinfo_transition_latency": 305_000,
            },
            [240, 400, 600, 800, 1008, 1080, 1188, 1296],
        ),
        ({"cpuinfo_min_freq": 412_000, "cpuinfo_max_freq": 750_000}, [412, 500, 600, 700, 750]),
        ({"cpuinfo_min_freq": 400_000, "cpuinfo_max_freq": 400_000}, [400]),
        ({"cpuinfo_min_freq": 400_000, "cpuinfo_max_freq": 4_294_967_295}, None),
        ({"cpuinfo_min_freq": "<unknown>", "cpuinfo_max_freq": "<unknown>"}, None),
    ],
)
def test_the_frequencies_come_from_the_list_or_the_range(tmp_path, files, freqs_mhz):
    add_policy(tmp_path, 0, **files)
    found = [
        [khz / 1000 for khz in cluster.freqs_khz] for cluster in cpufreq.find_clusters(tmp_path)
    ]
    assert found == ([freqs_mhz] if freqs_mhz else [])


def test_each_cluster_has_its_own_list_which_may_have_a_hole(tree):
    listed = [*range(200_000, 1_000_001, 100_000), 1_200_000, 1_300_000, 1_400_000]
    put(tree.policy(0) / "scaling_available_frequencies", " ".join(map(str, listed)))
    lease_of(tree.root).hold((1_100_000, 2_000_000))
    assert [tree.read(first, "scaling_setspeed") for first in (0, 4)] == ["1200000", "2000000"]


def test_old_kernels_have_no_policy_folders(tree):
    for cpu in range(8):
        link = tree.cpufreq.parent / f"cpu{cpu}/cpufreq"
        link.unlink()
        shutil.copytree(tree.policy(cpu // 4 * 4), link)
    shutil.rmtree(tree.cpufreq)
    assert [cluster.cpus[0] for cluster in cpufreq.find_clusters(tree.root)] == [0, 4]


@pytest.mark.parametrize(
    ("driver", "is_pi", "scaling", "cpuinfo", "low_khz", "runs_khz"),
    [
        *(("cpufreq-dt", False, bad, None, 0, None) for bad in ["<unknown>", "", 0, -1, 2**32 - 1]),
        ("cpufreq-dt", False, None, 599_999, 0, 600_000),
        ("pcc-cpufreq", False, 1_200_000, 2_040_000, 0, 2_040_000),
        ("pcc-cpufreq", False, 1_200_000, "<unknown>", 0, 1_200_000),
        ("amd-pstate-epp", False, 399_000, None, 400_000, 399_000),
        ("intel_pstate", False, 400_000, None, 400_000, 400_000),
        ("intel_pstate", False, 400_000, None, 1_800_000, None),
        ("cpufreq-dt", True, 2_000_000, 1_950_000, 0, 1_950_000),
        ("cpufreq-dt", True, 1_500_000, 666_666, 0, 666_666),
    ],
)
def test_the_current_frequency_is_what_really_runs(
    tmp_path, driver, is_pi, scaling, cpuinfo, low_khz, runs_khz
):
    files = {"scaling_cur_freq": scaling, "cpuinfo_cur_freq": cpuinfo, MIN: low_khz}
    span = {"cpuinfo_min_freq": 400_000, "cpuinfo_max_freq": 2_100_000}
    add_policy(tmp_path, 0, scaling_driver=driver, **files, **span)
    [cluster] = cpufreq.find_clusters(tmp_path, firmware_clock=is_pi)
    assert cluster.current_khz() == runs_khz


@pytest.mark.parametrize(
    ("driver", "has_userspace"),
    [
        ("cpufreq-dt", True),
        ("acpi-cpufreq", True),
        ("intel_pstate", False),
        ("intel_cpufreq", True),
        ("amd-pstate-epp", False),
        ("amd-pstate", True),
        ("pcc-cpufreq", True),
        ("cppc_cpufreq", True),
        ("exynos_cpufreq", False),
    ],
)
@pytest.mark.parametrize("is_killed", [False, True])
def test_every_driver_is_steered_and_restored(
    tmp_path, monkeypatch, driver, has_userspace, is_killed
):
    # Where there is a `userspace`, it is a module that is not loaded yet.
    listed = {"scaling_available_governors": "performance powersave"}
    folder = add_policy(tmp_path, 0, scaling_driver=driver, **RANGE, **listed)
    governors = {"powersave", "userspace"} if has_userspace else {"powersave"}
    kernel = Kernel(monkeypatch, folder, governors, old=True)
    lease = lease_of(tmp_path)
    for freq_khz in (1_000_000, 1_800_000, 900_000):
        lease.hold([freq_khz])
        assert (lease.held, lease.problems) == (True, [])
        if has_userspace:
            assert (read(folder, "scaling_setspeed"), kernel.requests) == (str(freq_khz), FREE)
        else:
            assert kernel.limits_khz == (freq_khz, freq_khz)
    (lease_of(tmp_path) if is_killed else lease).release()
    assert (read(folder, "scaling_governor"), kernel.requests) == ("powersave", FREE)


@pytest.fixture(params=[{"old": True}, {"lag": 0}, {"lag": 5}], ids=["old", "new", "new and slow"])
def kernel(request, tmp_path, monkeypatch):
    """Return the kernel of a machine that has to be steered by its limits."""
    folder = add_policy(tmp_path, 0, scaling_driver="intel_pstate", **RANGE)
    return Kernel(monkeypatch, folder, {"powersave"}, **request.param)


def test_limits_are_restored_in_an_order_that_the_kernel_takes(kernel, tmp_path):
    kernel.set(1_000_000, 1_000_000)
    lease = lease_of(tmp_path)
    lease.hold([1_000_000])
    kernel.set(1_400_000, 1_400_000)
    kernel.writes.clear()
    lease.release()
    assert kernel.writes == [(MIN, 1_000_000), (MAX, 1_000_000)]
    assert not lease.needs_restore


def test_the_users_own_limits_bind_and_come_back(kernel, tmp_path):
    kernel.set(1_000_000, 1_500_000)
    lease = lease_of(tmp_path)
    for asked_khz, pinned_khz in [(2_000_000, 1_500_000), (800_000, 1_000_000)]:
        lease.hold([asked_khz])
        assert kernel.limits_khz == (pinned_khz, pinned_khz)
    lease.release()
    assert kernel.requests == {MIN: 1_000_000, MAX: 1_500_000}


@pytest.mark.parametrize("has_cooling_device", [False, True])
def test_a_thermal_cap_is_never_saved_as_the_users_limit(kernel, tmp_path, has_cooling_device):
    kernel.set(cap_khz=900_000)
    if has_cooling_device:
        put(tmp_path / "sys/class/thermal/cooling_device3/type", "cpufreq-cpu0")
        put(tmp_path / "sys/class/thermal/cooling_device3/cur_state", 11)
    lease = lease_of(tmp_path)
    lease.hold([1_400_000])
    assert (lease.held, kernel.limits_khz) == (True, (900_000, 900_000))
    lease.release()
    assert kernel.requests == FREE


def test_a_lease_right_after_another_does_not_save_our_frequency(kernel, tmp_path):
    lease = lease_of(tmp_path)
    for _ in range(2):
        lease.hold([1_000_000])
        kernel.set()
        lease.release()
    assert kernel.requests == FREE


def test_limits_that_could_not_be_restored_are_not_saved_again(kernel, tmp_path):
    lease = lease_of(tmp_path)
    lease.hold([1_000_000])
    kernel.refused = {MIN, MAX}
    lease = lease_of(tmp_path)
    assert all(name in lease.problems[0] for name in (MIN, MAX))
    kernel.refused = set()
    lease.hold([1_200_000])
    lease.release()
    assert kernel.requests == FREE


def test_a_governor_that_was_not_saved_is_never_replaced(kernel, tmp_path):
    [cluster] = cpufreq.find_clusters(tmp_path)
    assert cluster.save().keys() == {MIN, MAX}
    cluster.driver = "intel_cpufreq"
    cluster.set_khz(1_000_000, lambda settings: None)
    assert {name for name, _ in kernel.writes} == {MIN, MAX}


def test_a_fixed_speed_that_is_only_a_thermal_cap_is_not_saved(tree):
    for name, value in [("governor", "userspace"), ("setspeed", 900_000), ("max_freq", 900_000)]:
        put(tree.policy(4) / f"scaling_{name}", value)
    assert big(tree).save()["scaling_setspeed"] == "900000"
    put(tree.root / "sys/class/thermal/cooling_device0/type", "thermal-cpufreq-1")
    put(tree.root / "sys/class/thermal/cooling_device0/cur_state", 11)
    assert big(tree).save()["scaling_setspeed"] == "2000000"


def test_a_cap_is_reported_and_does_not_end_the_lease(tree):
    lease = lease_of(tree.root)
    put(tree.policy(4) / MAX, 900_000)
    for _ in range(2):
        lease.hold((1_400_000, 1_400_000))
    assert lease.held
    assert lease.problems[0].startswith("CPU 4-7 is capped at 900 MHz")


def test_a_governor_changed_behind_our_back_is_taken_again_and_named(tree):
    lease = lease_of(tree.root)
    lease.hold((600_000, 600_000))
    put(tree.policy(4) / "scaling_governor", "performance")
    lease.hold((600_000, 600_000))
    assert (lease.held, tree.governors()) == (True, ["userspace", "userspace"])
    assert "another program set the governor to performance" in lease.problems[0]
    lease.release()
    assert (tree.governors(), lease.problems) == (["ondemand", "ondemand"], [])


def take_offline(tree, how):
    if how == "its files fail":
        (tree.policy(4) / "related_cpus").unlink()
    else:
        for cpu in range(4, 8):
            put(tree.cpufreq.parent / f"cpu{cpu}/online", 0)


@pytest.mark.parametrize("how", ["its files fail", "its CPUs say so"])
def test_an_offline_cluster_is_skipped(tree, how):
    lease = lease_of(tree.root)
    take_offline(tree, how)
    assert [cluster.cpus for cluster in cpufreq.find_clusters(tree.root)] == [(0, 1, 2, 3)]
    lease.hold((600_000, 600_000))
    assert (lease.held, lease.problems, tree.governors()) == (True, [], ["userspace", "ondemand"])


def test_a_cluster_that_goes_offline_while_held_is_restored_when_it_returns(tree):
    lease = lease_of(tree.root)
    lease.hold((600_000, 600_000))
    take_offline(tree, "its CPUs say so")
    lease.release()
    assert (lease.needs_restore, tree.governors()) == (True, ["ondemand", "userspace"])
    put(tree.cpufreq.parent / "cpu6/online", 1)
    lease.release()
    assert (lease.needs_restore, tree.governors()) == (False, ["ondemand", "ondemand"])


@pytest.mark.parametrize("folder", ["ondemand", "policy4/ondemand"])
def test_a_governors_tuning_comes_back(tree, folder):
    threshold = tree.cpufreq / folder / "up_threshold"
    put(threshold, 25)
    lease = lease_of(tree.root)
    lease.hold((600_000, 600_000))
    put(threshold, 95)
    lease.release()
    assert threshold.read_text() == "25\n"


def test_a_user_who_could_not_put_the_tuning_back_leaves_the_governor_alone(open_folder):
    tree = Tree(open_folder / "root")
    put(tree.cpufreq / "ondemand/up_threshold", 25)
    for path in (open_folder, *tree.cpufreq.glob("policy*/scaling_[gms]*")):
        os.chown(path, NOBODY, NOBODY)
    before = tree.snapshot()
    with as_nobody():
        lease = lease_of(tree.root, open_folder)
        lease.hold((1_400_000, 600_000))
        assert (lease.held, tree.governors()) == (True, ["ondemand", "ondemand"])
        assert (tree.read(4, MIN), tree.read(4, MAX)) == ("600000", "600000")
        lease.release()
    assert tree.snapshot() == before


def test_a_user_who_may_not_write_gets_a_remedy_that_works(open_folder):
    spec = board_configs.load("odroid-xu3")
    Tree(open_folder)
    with as_nobody():
        [problem] = linux.open_board(open_folder, spec).frequency_problems
    assert "policy0/scaling_governor is not writable" in problem.what
    rule = problem.remedy.rpartition(": z /")[2]
    put(open_folder / "rule.conf", f"z {open_folder}/{rule}")
    tmpfiles = program_or_skip("systemd-tmpfiles", "systemd")
    subprocess.run([tmpfiles, "--create", open_folder / "rule.conf"], check=True)
    with as_nobody():
        assert linux.open_board(open_folder, spec).frequency_problems == []


def test_one_refused_write_does_not_stop_a_restore(tree):
    put(tree.cpufreq / "ondemand/up_threshold", 95)
    saved = {"ondemand/gone": "1", "ondemand/up_threshold": "25", "scaling_governor": "powersave"}
    with pytest.raises(HardwareError, match=r"cannot write 1 to .*gone"):
        big(tree).restore(saved)
    assert tree.read(4, "scaling_governor") == "powersave"
    assert (tree.cpufreq / "ondemand/up_threshold").read_text() == "25\n"
