"""These tests check who may speak to a real controller, and what bad messages do to it."""

import contextlib
import dataclasses
import re

import msgpack
import pytest
import zmq

from joulepace import JoulepaceError, Pool
from joulepace.wire import keys
from joulepace.wire.agent_messages import ClusterInfo, Hello, Orders, Refused, Report
from joulepace.wire.client import ask_status
from joulepace.wire.codec import encode
from joulepace.wire.job_messages import Discard
from joulepace.wire.pool_messages import Borrow
from joulepace.wire.sockets import Connection
from joulepace.wire.status import StatusQuery

from support.processes import JOULEPACE, WORKERS, eventually, run, run_json

pytestmark = pytest.mark.slow

HELLO = Hello("a", "seat", "run", "board", None, (ClusterInfo("c", (0,), (600_000,), None),))


def test_an_agent_imports_nothing_heavy(launcher):
    launcher.controller()
    agent = launcher.agent("a", PYTHONVERBOSE="1")
    launcher.node("a")
    modules = set(re.findall(r"^import '([\w.]+)'", agent.output(), re.MULTILINE))
    assert {"joulepace.agent._sampler", "zmq"} <= modules
    heavy = ("numpy", "rich", "matplotlib", "cloudpickle", "sqlite3", "asyncio", "_hashlib")
    ours = ("joulepace.controller", "joulepace.sim", "joulepace.qtm")
    assert [name for name in modules if name.startswith(heavy + ours)] == []


def test_a_node_that_has_left_is_forgotten_and_keeps_its_energy(launcher):
    launcher.controller()
    agent = launcher.agent("a")
    energy_j = launcher.node("a").energy_j
    forget = ["forget", "a", "--controller", launcher.address]
    assert "a is online" in run(*forget, status=1).stderr
    agent.terminate()
    launcher.node("a", lambda node: not node.online)
    assert "forgotten a" in run(*forget).stdout
    assert launcher.status().nodes == ()
    launcher.agent("a")
    assert launcher.node("a", lambda node: node.online).energy_j >= energy_j


def test_of_two_controllers_the_last_is_asked_with_a_warning(launcher):
    launcher.controller()
    last = ["--controller", launcher.address]
    done = run("status", "--controller", "no address", *last)
    assert f"only the last counts: {launcher.address}" in done.stderr
    assert run("status", *last, *last).stderr == ""


def test_a_second_agent_of_one_name_is_refused_and_a_restart_is_not(launcher):
    launcher.controller()
    first = launcher.agent("a")
    energy_j = launcher.node("a").energy_j
    rival = launcher.agent("b", state="a")
    assert rival.wait(20) == 1
    assert "another agent is using" in rival.output()
    clone = launcher.agent("a", state="elsewhere")
    eventually(lambda: "another agent named a is online" in clone.output())
    clone.kill()
    first.kill()
    first.wait()
    second = launcher.agent("a")
    eventually(lambda: "joined" in second.output())
    assert "refuses" not in second.output()
    assert launcher.node("a").energy_j >= energy_j


def test_a_fleet_beyond_the_soft_limit_on_descriptors_is_served(launcher):
    (launcher.folder / "c.toml").write_text(f'listen = "{launcher.address}"')
    launcher.spawn(
        "sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *JOULEPACE, "controller", "c.toml"
    )
    launcher.status()
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        peers = [stack.enter_context(context.socket(zmq.DEALER)) for _ in range(100)]
        for index, peer in enumerate(peers):
            peer.linger, peer.rcvtimeo = 0, 20_000
            peer.connect(launcher.address)
            peer.send(encode(dataclasses.replace(HELLO, name=f"n{index}", basis="measured")))
        assert {msgpack.unpackb(peer.recv())["kind"] for peer in peers} == {"orders"}
        for energy_j in (1.0, 2.0, 3.0):
            for peer in peers:
                peer.send(encode(Report(1.0, energy_j, 0.0, (), (1,), (0.5,), None, False, ())))
        eventually(lambda: [node.energy_j for node in launcher.status().nodes] == [3.0] * 100)


def test_bad_messages_are_dropped_and_counted(launcher):
    controller = launcher.controller()
    launcher.agent("a")
    energy_j = launcher.node("a").energy_j
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, 20_000
        peer.connect(launcher.address)
        for frames in (
            [b""],
            [b"\xc1 noise"],
            [msgpack.packb([1, 2])],
            [msgpack.packb({"v": 1, "kind": "report", "energy_j": "much"})],
            [encode(Orders(None, 1.0))],
            [encode(StatusQuery()), b"more"],
            [bytes(2 << 20)],
            [bytes(20 << 20)],
            [msgpack.packb({"v": 99, "kind": "hello"})],
        ):
            peer.send_multipart(frames)
        for reason in ("2097152 bytes", "limit is 1048576", "version 99 met version 1"):
            assert reason in msgpack.unpackb(peer.recv())["reason"]
        peer.send(encode(dataclasses.replace(HELLO, name="b")))
        peer.send(encode(Report(1.0, 1.0, 0.0, (), (1, 2, 3), (), None, False, ())))
        expected = {"malformed": 7, "oversized": 2, "version": 1}
        eventually(lambda: launcher.status().dropped_messages == expected)
    launcher.node("a", lambda node: node.online and node.energy_j > energy_j)
    assert "Traceback" not in controller.output()
    assert "7 malformed" in run("status", "--controller", launcher.address).stdout


def test_a_busy_port_and_an_absent_controller_are_explained(launcher, tmp_path):
    assert "no answer from" in run("status", "--controller", launcher.address, status=1).stderr
    launcher.controller()
    launcher.status()
    (tmp_path / "other.toml").write_text(f'listen = "{launcher.address}"\nstate = "other.db"')
    assert "use a free port" in run("controller", tmp_path / "other.toml", status=1).stderr


@pytest.fixture
def secured(launcher, tmp_path):
    """Start a controller with keys, and return its own identity and those that it has issued."""
    folder = tmp_path / "keys"
    identities = {"controller": keys.create_controller_key(folder)}
    for name, role in [("a", "agent"), ("wall", "viewer"), ("me", "client")]:
        identities[name] = keys.issue(folder, name, role, tmp_path / f"{name}-keys")
    launcher.controller('keys = "keys"')
    launcher.status(identities["controller"])
    return identities


def test_keys_work_end_to_end_and_can_be_revoked(secured, launcher, tmp_path):
    launcher.agent("a", "--keys", tmp_path / "a-keys", *WORKERS, 1)
    launcher.node("a", identity=secured["wall"])
    with Pool.connect(launcher.address, keys=tmp_path / "me-keys", isolate=True) as pool:
        assert pool.map(abs, [-1]) == [1]
        run("keys", "revoke", tmp_path / "keys", "me")
        launcher.node("a", lambda node: not node.workers_lent, identity=secured["wall"])
    shown = run_json("status", "--controller", launcher.address, "--keys", tmp_path / "wall-keys")
    assert shown["nodes"][0]["online"]
    run("keys", "revoke", tmp_path / "keys", "a")
    launcher.node("a", lambda node: not node.online, identity=secured["wall"])


def test_a_peer_without_a_valid_key_gets_nothing(secured, launcher):
    stranger = keys.new_identity("wall", "viewer", secured["controller"])
    misled = dataclasses.replace(secured["wall"], controller=stranger.public)
    for identity in (None, stranger, misled):
        with pytest.raises(JoulepaceError, match=r"no answer.*keys"):
            ask_status(launcher.address, identity, timeout_s=0.5)
    assert launcher.status(secured["wall"]).dropped_messages["unauthorised"] >= 1


@pytest.mark.parametrize(
    ("key", "message", "reason"),
    [
        ("a", dataclasses.replace(HELLO, name="b"), "cannot be used under the name b"),
        ("a", StatusQuery(), "is an agent's key"),
        ("a", Borrow(None), "running loops takes a client's key"),
        ("wall", Discard("0123abcd", b""), "running loops takes a client's key"),
        ("wall", dataclasses.replace(HELLO, name="wall"), "only an agent's may join"),
    ],
)
def test_a_key_is_limited_to_its_role_and_name(secured, launcher, key, message, reason):
    link = Connection(launcher.address, [Refused], secured[key])
    with contextlib.closing(link), pytest.raises(JoulepaceError, match=reason):
        link.ask(message, 20)
    assert launcher.status(secured["wall"]).nodes == ()
