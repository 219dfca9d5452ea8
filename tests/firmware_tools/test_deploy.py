"""Deploys through a real sshd, onto Debian's Python, into scratch prefixes."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from joulepace.wire import keys

from support.fleet import Fleet, debian_packages_or_skip
from support.processes import is_alive, run
from support.sysfs import Tree

pytestmark = pytest.mark.slow

# Each of these means something to a shell or to systemd.
AWKWARD = "it's $HOME; %n `id` é"


@pytest.fixture
def fleet(launcher):
    debian_packages_or_skip("click", "msgpack", "serial", "zmq")
    with contextlib.closing(Fleet(launcher)) as fleet:
        yield fleet


def agent_pid(prefix):
    return json.loads((prefix / "opt/joulepace/process.json").read_text())["pid"]


def snapshot(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in paths if path.suffix != ".log"}


def test_from_a_dry_run_to_an_uninstall(fleet):
    one, two = fleet.folder / AWKWARD, fleet.folder / "two"
    first = {"name": "one", "prefix": one, "mock": "odroid-xu3"}
    others = [{"name": name, "ssh": name, "prefix": two} for name in ("dead", "stranger")]
    fleet.write(*others, first, {"name": "two", "prefix": two, "mock": "odroid-xu4"})

    planned = fleet.deploy("--dry-run", "--only", "one")["one"]
    assert planned["result"] == "planned"
    assert not one.exists()
    assert keys.authorised_peers(fleet.keys) == []

    hosts = fleet.deploy(status=1)
    assert "Connection refused" in hosts["dead"]["error"]
    assert "accept its host key" in hosts["stranger"]["error"]
    for name in ("one", "two"):
        assert (hosts[name]["result"], hosts[name]["joined"]) == ("changed", True)
    assert hosts["one"]["changes"] == planned["changes"]
    assert "XU3" in fleet.node("one").board
    assert "XU4" in fleet.node("two").board
    identity = keys.load_identity(one / "etc/joulepace/agent-keys", "agent")
    assert keys.authorised_peers(fleet.keys)[0] == identity.peer
    assert not any(identity.secret in path.read_text() for path in snapshot(fleet.keys))
    maps = Path(f"/proc/{agent_pid(one)}/maps").read_text()
    assert f"{one}/opt/joulepace/current/joulepace/agent/_sampler" in maps
    assert "/usr/lib/python3/dist-packages/zmq" in maps
    assert b"doctor" in subprocess.check_output([two / "usr/local/bin/joulepace", "--help"])

    before = snapshot(one / "opt", one / "etc", fleet.keys)
    pid = agent_pid(one)
    again = fleet.deploy("--only", "one")["one"]
    assert (again["result"], again["changes"], again["joined"]) == ("unchanged", [], True)
    assert snapshot(one / "opt", one / "etc", fleet.keys) == before
    assert is_alive(pid)

    (two / "etc/theirs").touch()
    fleet.deploy("--uninstall", "--only", "one", "--only", "two")
    assert not is_alive(pid)
    assert list(one.iterdir()) == []
    assert list(snapshot(two)) == [two / "etc/theirs"]
    assert keys.authorised_peers(fleet.keys) == []
    assert not keys.is_revoked(fleet.keys, "one")


def test_a_host_reads_a_board_file_with_the_libraries_that_it_was_sent(fleet):
    prefix = fleet.folder / "prefix"
    fleet.write({"name": "one", "prefix": prefix, "mock": "odroid-xu3"})
    fleet.deploy("--wait", "0")
    board = fleet.folder / "board.toml"
    board.write_text('name = "Плата"\nextends = "odroid-xu3"\n', "cp1251")
    options = ["--json", "--board", board, "--root", Tree(fleet.folder / "xu3").root]
    options += ["--state-dir", fleet.folder / "state"]
    command = [prefix / "usr/local/bin/joulepace", "doctor", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Плата" in str(json.loads(done.stdout))
    [warning] = done.stderr.splitlines()
    assert "was read as windows-1251" in warning


def test_an_upgrade_a_failed_one_and_a_revoked_key(fleet):
    prefix = fleet.folder / "prefix"
    host = {"name": "one", "prefix": prefix, "mock": "odroid-xu3"}
    code = prefix / "opt/joulepace/current/joulepace"
    key = prefix / "etc/joulepace/agent-keys"
    fleet.write(host)
    fleet.deploy()
    identity = keys.load_identity(key)
    pid = agent_pid(prefix)

    # This pretends that an older release is there, and that the new one cannot start.
    (code / "retired.py").touch()
    fleet.write(host | {"root": "/no/such/folder"})
    failed = fleet.deploy("--wait", "0.1", status=1)["one"]
    assert "did not join" in failed["error"]
    assert "was put back" in failed["error"]
    assert (code / "retired.py").exists()
    assert not is_alive(pid)
    fleet.node("one")

    fleet.write(host | {"mock": "odroid-xu4"})
    assert fleet.deploy()["one"]["joined"]
    assert "XU4" in fleet.node("one").board
    assert not (code / "retired.py").exists()
    assert keys.load_identity(key) == identity

    run("keys", "revoke", fleet.keys, "one")
    assert "revoked" in fleet.deploy(status=1)["one"]["error"]
    assert keys.authorised_peers(fleet.keys) == []
    fleet.deploy("--new-key", "--wait", "0")
    assert keys.authorised_peers(fleet.keys) == [keys.load_identity(key).peer] != [identity.peer]
