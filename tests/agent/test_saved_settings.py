"""Whoever comes after a killed agent finds the board's original settings."""

import json
import os

import pytest

from joulepace import InputError, JoulepaceError
from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.hal import cpufreq

from support.sysfs import Tree, put
from support.unprivileged import NOBODY, as_nobody

SLOW = (1_400_000, 600_000)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.fixture
def open_tree(open_folder):
    (open_folder / "root/run/lock").mkdir(parents=True)
    for folder in (open_folder, open_folder / "root/run/lock"):
        folder.chmod(0o1777)
    return Tree(open_folder / "root")


def start(tree, state):
    folder = tree.root.parent / state
    folder.mkdir(exist_ok=True)
    lease = Lease(cpufreq.find_clusters(tree.root), SavedSettings.of_machine(tree.root, folder))
    lease.recover()
    return lease


def let_nobody_steer(tree):
    for path in tree.cpufreq.glob("policy*/scaling_[gms]*"):
        os.chown(path, NOBODY, NOBODY)


def test_another_state_folder_does_not_save_our_frequency_as_the_original(tree):
    start(tree, "first").hold(SLOW)
    lease = start(tree, "second")
    lease.hold(SLOW)
    lease.release()
    assert tree.governors() == ["ondemand", "ondemand"]
    assert list(tree.root.parent.rglob("*lease*")) == []
    put(tree.policy(4) / "scaling_governor", "schedutil")
    start(tree, "first")
    assert tree.governors() == ["ondemand", "schedutil"]


def test_either_the_record_or_its_copy_is_enough(tree):
    for lost in ("state/lease.json", f"root/run/lock/joulepace-lease-{os.geteuid()}.json"):
        start(tree, "state").hold(SLOW)
        (tree.root.parent / lost).unlink()
        start(tree, "state")
        assert tree.governors() == ["ondemand", "ondemand"]


def test_a_copy_from_before_a_reboot_is_ignored(tree):
    start(tree, "first").hold(SLOW)
    put(tree.root / "proc/sys/kernel/random/boot_id", "second-boot")
    put(tree.policy(4) / "scaling_governor", "schedutil")
    start(tree, "second")
    assert tree.read(4, "scaling_governor") == "schedutil"


def test_root_cleans_up_after_a_user_and_a_user_asks_root(open_tree):
    let_nobody_steer(open_tree)
    with as_nobody():
        start(open_tree, "user").hold(SLOW)
    assert open_tree.governors() == ["userspace", "userspace"]
    lease = start(open_tree, "admin")
    assert open_tree.governors() == ["ondemand", "ondemand"]
    lease.hold(SLOW)
    with as_nobody(), pytest.raises(JoulepaceError, match="sudo joulepace restore"):
        start(open_tree, "user")


def test_a_user_who_may_not_steer_cannot_have_root_do_it(open_tree):
    settings = {"cpu4": {"scaling_governor": "powersave"}}
    copy = {"format": 1, "boot_id": "first-boot", "clusters": settings, "home": "/nowhere"}
    with as_nobody():
        put(open_tree.root / f"run/lock/joulepace-lease-{NOBODY}.json", json.dumps(copy))
    start(open_tree, "admin")
    assert open_tree.governors() == ["ondemand", "ondemand"]


@pytest.mark.parametrize(
    "saved",
    [{"../../other": "1"}, {"scaling_max_freq": "1"}, {"scaling_min_freq": "1.4 GHz"}],
)
def test_a_record_can_only_name_frequency_settings(tree, saved):
    record = {"format": 1, "boot_id": "first-boot", "clusters": {"cpu4": saved}}
    put(tree.root.parent / "state/lease.json", json.dumps(record))
    with pytest.raises(InputError, match=r"lease\.json: clusters\.cpu4"):
        start(tree, "state")
