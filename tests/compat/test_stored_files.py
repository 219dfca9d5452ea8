"""Files that the release wrote still open, and still mean the same.

The controller's state file is a part of the recorded surface. tests/data/README.md lists further
fixtures, which are tested beside the code that reads them.
"""

import contextlib
import json
import os
import shutil

import numpy as np
import pytest
from compat.facts import RELEASE_DATA
from compat.processes import json_of, output_of, wait_for

import joulepace

from support.fleet import Fleet, debian_packages_or_skip
from support.sysfs import Tree, put

pytestmark = pytest.mark.slow

STORED = RELEASE_DATA / "stored"


def copy_private(name, target):
    """Copy a fixture with the modes that keys must have, which git does not keep."""
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (STORED / name).is_dir():
        shutil.copytree(STORED / name, target)
    else:
        shutil.copy(STORED / name, target)
    for path in (target, *target.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)


def test_keys_still_admit_their_holders_and_a_revoked_one_stays_out(launcher, tmp_path):
    copy_private("keys", tmp_path / "keys")
    listed = json_of(tmp_path, "keys", "list", "keys/controller")["keys"]
    roles = {key["name"]: key["role"] for key in listed}
    assert roles == {"me": "client", "screen": "viewer", "xu4-1": "agent"}

    launcher.controller('keys = "keys/controller"')
    launcher.agent("xu4-1", "--keys", "keys/xu4-1")
    status = ("status", "--controller", launcher.address, "--keys")
    wait_for(lambda: json_of(tmp_path, *status, "keys/screen")["nodes"], bool, "the agent")
    output_of(tmp_path, *status, "keys/gone", status=1)
    assert json_of(tmp_path, *status, "keys/me")["dropped_messages"]["unauthorised"]


def test_a_finished_job_is_collected_with_the_users_key(launcher, tmp_path, monkeypatch):
    key = tmp_path / "home/joulepace/user-key.json"
    copy_private("user-key.json", key)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    shutil.copytree(STORED / "state.db.runs", tmp_path / "state.db.runs")
    [job] = (STORED / "state.db.runs").iterdir()
    launcher.controller()

    collect = ("qtm", "--controller", launcher.address, "--collect", job.name)
    assert json_of(tmp_path, *collect, "--out", "result.npz")["steps"] == 20
    assert (tmp_path / "result.npz").read_bytes() == (job / "result.npz").read_bytes()
    assert key.read_bytes() == (STORED / "user-key.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("lease.json", "state/lease.json"),
        ("lease-copy.json", f"board/run/lock/joulepace-lease-{os.geteuid()}.json"),
    ],
    ids=["in the state folder", "the shared copy"],
)
def test_a_lease_that_was_left_behind_is_restored(tmp_path, name, path):
    # The little cluster was held by pinning its limits, and the big one by `userspace`.
    tree = Tree(tmp_path / "board")
    put(tree.policy(0) / "scaling_min_freq", 600_000)
    put(tree.policy(0) / "scaling_max_freq", 600_000)
    put(tree.policy(4) / "scaling_governor", "userspace")
    put(tree.cpufreq / "ondemand/up_threshold", 95)
    copy_private(name, tmp_path / path)

    restored = json_of(tmp_path, "restore", "--root", "board", "--state-dir", "state")
    assert restored["problems"] == []
    assert tree.read(0, "scaling_min_freq") == "200000"
    assert tree.read(0, "scaling_max_freq") == "1200000"
    assert tree.read(4, "scaling_governor") == "ondemand"
    assert (tree.cpufreq / "ondemand/up_threshold").read_text().strip() == "77"
    assert not (tmp_path / path).exists()


def test_a_host_that_the_release_deployed_to_can_be_upgraded(launcher, tmp_path):
    debian_packages_or_skip("click", "msgpack", "serial", "zmq")
    home = tmp_path / "prefix/opt/joulepace"
    for name in ("receipt.json", "process.json"):
        copy_private(name, home / name)
    with contextlib.closing(Fleet(launcher)) as fleet:
        fleet.write({"name": "one", "prefix": tmp_path / "prefix", "mock": "odroid-xu3"})
        host = fleet.deploy("--dry-run")["one"]
    assert (host["result"], host["error"]) == ("planned", None)


def test_a_pool_keeps_what_was_learned_about_frequencies(tmp_path):
    state = shutil.copy(STORED / "pool-state.json", tmp_path / "state.json")
    before = json.loads(state.read_text())["loops"]["rows"]
    assert len({profile["selector"] for profile in before}) > 1
    with joulepace.Pool(2, state=state) as pool:
        loop = pool.loop(np.arange, name="rows", schedule="sarsa")
        for _ in range(5):
            loop(64)
    after = json.loads(state.read_text())["loops"]["rows"]
    assert len(after) > len(before)
    assert [profile for profile in before if profile not in after] == []


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    [checkpoint] = STORED.glob("state.db.runs/*/checkpoint.npz")
    steps_seen = []
    resumed = joulepace.qtm.run(
        particles=51,
        steps=23,
        checkpoint=shutil.copy(checkpoint, tmp_path),
        progress=lambda done, steps: steps_seen.append(done),
    )
    assert steps_seen == [21, 22, 23]
    # The first steps used another machine's `exp` and `log`.
    unbroken = joulepace.qtm.run(particles=51, steps=23)
    np.testing.assert_allclose(resumed.x, unbroken.x, rtol=0, atol=1e-12)


def test_a_report_is_made_of_saved_results(tmp_path):
    names = ("qtm-result.npz", "demo.json", "pool-state.json", "pool-stats.json", "state.db")
    copies = [shutil.copy(STORED / name, tmp_path) for name in names]
    report = json_of(tmp_path, "report", *copies, "-o", "report.html")
    assert len(report["sources"]) == len(names)
    assert "<img" in (tmp_path / "report.html").read_text()
