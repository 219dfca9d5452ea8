"""The switches, against stand-in plugs on loopback."""

import contextlib
import dataclasses
import logging
import sys
import threading

import pytest

from joulepace.controller.power.settings import NodeSettings
from joulepace.controller.power.switches import PowerSwitches
from joulepace.controller.power.timings import Timings

from support.network import Network
from support.plugs import STAND_INS, Shelly, Tasmota
from support.processes import eventually

# What must not run out on a slow machine is long, and what a test waits for is short.
QUICK = Timings(
    poll_s=0.02,
    request_timeout_s=30,
    stale_s=1,
    refused_retry_s=0.05,
    settle_s=0.05,
    min_off_s=0.05,
    packet_repeat_s=0.05,
)
PASSWORD = "hunter2 & ü"
each_model = pytest.mark.parametrize("model", STAND_INS)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def start(closing):
    """Start switches whose node "a" is online, and has a plug if one is given."""
    started = []

    def start(plug=None, **timings):
        switches = PowerSwitches(dataclasses.replace(QUICK, **timings))
        started.append(switches)
        switches.set_online("a", True)
        switches.configure([NodeSettings("a", plug)])
        return switches

    yield start
    for switches in started:
        switches.close(0)


def halt(switches, plug):
    eventually(lambda: switches.reading("a"))
    switches.switch_off("a", ["true"], True)
    switches.set_online("a", False)
    plug.power_w = 1.0


def await_requests(plug, count=10):
    goal = len(plug.requests) + count
    eventually(lambda: len(plug.requests) >= goal)


def await_problem(switches, text):
    return eventually(lambda: text in (found := switches.problems().get("a", "")) and found)


@each_model
def test_a_node_is_metered_cut_and_woken(model, start, closing, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    plug = closing(STAND_INS[model](PASSWORD, channels=2))
    other, outlet = plug.outlets
    (tmp_path / "password").write_text(PASSWORD + "\r\n")
    outlet.power_w, outlet.energy_j = 500.0, 1e6
    switches = start(plug.settings(channel=1, password_file=str(tmp_path / "password")))
    reading = eventually(lambda: (found := switches.reading("a")) and found.energy_j and found)
    assert reading.power_w == 500
    assert reading.energy_j <= outlet.energy_j - 1e6 + 4
    halt(switches, outlet)
    eventually(lambda: not outlet.is_on and outlet.timer)
    eventually(lambda: (found := switches.reading("a")) and found.power_w == 0)
    switches.switch_on("a", ["touch", str(tmp_path / "{node}-woken")])
    eventually((tmp_path / "a-woken").exists)
    assert (outlet.switches, other.switches, switches.problems()) == ([False, True], [], {})
    assert "hunter2" not in caplog.text + "".join(plug.requests)
    assert "HTTP Request" not in caplog.text


@each_model
def test_a_plug_comes_back_when_the_controller_is_gone(model, start, closing):
    plug = closing(STAND_INS[model]())
    switches = start(plug.settings(), flip_back_s=1)
    halt(switches, plug)
    eventually(lambda: plug.outlet.switches)
    switches.close(0)
    eventually(lambda: plug.outlet.switches == [False, True])


@each_model
def test_a_new_controller_can_hold_a_cut_node_off_for_good(model, start, closing, tmp_path):
    plug = closing(STAND_INS[model]())
    plug.outlet.switch(False, 600)
    switches = start(plug.settings())
    switches.set_online("a", False)
    switches.switch_off("a", ["touch", str(tmp_path / "ran")], returns_by_itself=False)
    eventually(lambda: plug.outlet.timer is None)
    await_requests(plug)
    assert (plug.is_on, (tmp_path / "ran").exists()) == (False, False)


@each_model
def test_closing_waits_for_the_power_cycle_of_a_halting_board(model, start, closing, tmp_path):
    plug = closing(STAND_INS[model]())
    switches = start(plug.settings(meter=False), halt_grace_s=0.2)
    switches.switch_off("a", ["touch", str(tmp_path / "told")], True)
    eventually((tmp_path / "told").exists)
    switches.switch_on("a", None)
    switches.set_online("a", False)
    switches.close(60)
    assert plug.outlet.switches == [False, True]
    eventually(lambda: "power-switches" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("fault", ["drop", "mute"])
def test_a_plug_that_is_away_is_reported_and_tried_again(fault, start, closing):
    plug = closing(Shelly())
    switches = start(plug.settings())
    halt(switches, plug)
    eventually(lambda: not plug.is_on)
    plug.fault = fault
    await_problem(switches, f"the plug at {plug.url} does not answer")
    assert switches.reading("a") is None
    switches.switch_on("a", None)
    plug.fault = None
    eventually(lambda: plug.is_on and not switches.problems())


def test_dead_plugs_delay_no_other(start, closing):
    dead, live = closing(Shelly(channels=32)), closing(Shelly())
    dead.fault = "hang"
    switches = start(request_timeout_s=600)
    nodes = [NodeSettings(f"dead-{i}", dead.settings(channel=i)) for i in range(32)]
    switches.configure([*nodes, NodeSettings("a", live.settings(hard_off=True))])
    eventually(lambda: len(dead.requests) == 32)
    switches.switch_off("a", None, True)
    eventually(lambda: not live.is_on)
    assert len(dead.requests) == 32


def test_a_plug_that_hangs_is_given_up_on(start, closing):
    plug = closing(Shelly())
    plug.fault = "hang"
    await_problem(start(plug.settings(), request_timeout_s=0.05), "does not answer")


@each_model
def test_a_password_is_mended_without_a_reload(model, start, closing, tmp_path):
    plug, path = closing(STAND_INS[model](PASSWORD)), tmp_path / "password"
    switches = start(plug.settings(password_file=str(path)))
    await_problem(switches, "cannot be read: No such file")
    path.write_text("hunter3")
    assert "hunter" not in await_problem(switches, "wants a password")
    path.write_text(PASSWORD)
    eventually(lambda: switches.reading("a") and not switches.problems())


@pytest.mark.parametrize("password", [None, PASSWORD])
@pytest.mark.parametrize(
    ("model", "stated"), [(a, b) for a in STAND_INS for b in STAND_INS if a != b]
)
def test_a_wrong_model_is_named(model, stated, password, start, closing):
    plug = closing(STAND_INS[model](password))
    await_problem(start(plug.settings(model=stated)), f'set model = "{model}"')


@each_model
def test_a_missing_channel_or_meter_is_reported(model, start, closing):
    plug = closing(STAND_INS[model](has_meter=False))
    switches = start(plug.settings(channel=1), stale_s=0.1)
    await_problem(switches, "has no channel 1")
    switches.configure([NodeSettings("a", plug.settings())])
    await_problem(switches, "set meter = false")
    assert (switches.has_meter("a"), switches.reading("a")) == (True, None)
    switches.configure([NodeSettings("a", plug.settings(meter=False))])
    await_requests(plug)
    assert (switches.has_meter("a"), switches.problems()) == (False, {})


def test_one_meter_for_a_whole_strip_is_not_a_nodes(start, closing):
    plug = closing(Tasmota(channels=3))
    plug.has_one_meter_for_all = True
    await_problem(start(plug.settings(), stale_s=0.1), "no watts for this outlet alone")


@pytest.mark.parametrize(
    "answer",
    [
        (200, "<html>A printer</html>", {}),
        (200, "[" * 50_000, {}),
        (200, {"output": True, "apower": 4, "padding": "x" * 100_000}, {}),
        (200, {"output": "yes"}, {}),
    ],
    ids=["html", "nested", "long", "mistyped"],
)
def test_what_is_not_a_plug_is_reported(answer, start, closing):
    plug = closing(Shelly())
    plug.fault = answer
    await_problem(start(plug.settings()), "does not answer as a plug")


def test_no_redirect_or_proxy_is_followed(start, closing, monkeypatch):
    plug, elsewhere = closing(Shelly()), closing(Shelly())
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    plug.fault = 302, "", {"Location": f"{elsewhere.url}/rpc/Switch.GetStatus?id=0"}
    await_problem(start(plug.settings()), "does not answer as a plug")
    assert elsewhere.requests == []


def test_an_old_tasmota_is_cut_only_for_a_power_cycle(start, closing):
    plug = closing(Tasmota())
    plug.has_timed_power = False
    switches = start(plug.settings())
    halt(switches, plug)
    problem = await_problem(switches, "upgrade to Tasmota 13.4")
    for _ in range(5):
        await_requests(plug, 2)
        assert (switches.problems(), plug.is_on) == ({"a": problem}, True)
    switches.switch_on("a", None)
    eventually(lambda: plug.outlet.switches == [False, True])


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["sh", "-c", "exit 3"], "`power_off` ended with exit status 3"),
        (["/nonexistent"], "`power_off` cannot start /nonexistent"),
        (["sleep", "600"], "`power_off` did not end within"),
        (None, "give it a `power_off` command"),
    ],
)
def test_a_board_whose_command_fails_is_not_cut(command, problem, start, closing):
    plug = closing(Shelly())
    timeout_s = 0.1 if command and command[0] == "sleep" else 60
    switches = start(plug.settings(), halt_grace_s=0, command_timeout_s=timeout_s)
    switches.switch_off("a", command, True)
    switches.set_online("a", False)
    await_problem(switches, problem)
    await_requests(plug)
    assert plug.outlet.switches == []


def test_status_255_is_a_problem_only_while_the_agent_stays(start):
    switches = start(leave_s=0)
    switches.set_online("a", True)
    switches.switch_off("a", ["sh", "-c", "exit 255"], True)
    await_problem(switches, "`power_off` ended with exit status 255")
    switches.set_online("a", False)
    assert switches.problems() == {}


def test_commands_need_no_table_and_use_no_shell(start, capfd):
    switches = start()
    switches.switch_off("b", ["echo", "off", "{node};", "$HOME"], True)
    switches.switch_on("c", ["sh", "-c", "exit 4"])
    switches.switch_on("d", None)
    seen = []
    eventually(lambda: seen.append(capfd.readouterr().err) or "off b; $HOME" in "".join(seen))
    switches.close(60)
    assert "`wake` ended with exit status 4" in switches.problems()["c"]
    assert "switch it on by hand" in switches.problems()["d"]


def test_a_reload_does_not_strand_a_node_whose_plug_it_removes(start, closing):
    plug = closing(Shelly())
    switches = start(plug.settings())
    halt(switches, plug)
    eventually(lambda: not plug.is_on)
    switches.configure([])
    eventually(lambda: plug.is_on and not switches.has_meter("a"))


# The first argument is the address to send to. The program ends by printing its problems.
WAKER = """
import sys
from joulepace.controller.power.settings import NodeSettings, WakeOnLanSettings
from joulepace.controller.power.switches import PowerSwitches
switches = PowerSwitches()
switches.configure([NodeSettings("a", None, WakeOnLanSettings("02-00-00-00-00-0A", *sys.argv[1:]))])
switches.switch_on("a", None)
switches.close(60)
print("problems:", switches.problems())
"""
NETWORK_CARD = """
import socket
card = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
card.bind(("", 9))
print("listening", flush=True)
while True:
    print(card.recv(1000).hex(), flush=True)
"""


@pytest.mark.slow
def test_the_magic_packet_crosses_a_private_network(launcher, closing):
    network = closing(Network())
    network.add_host("a")
    card = launcher.spawn(*network.on("a"), sys.executable, "-c", NETWORK_CARD)
    eventually(lambda: "listening" in card.output())

    def wake(*address):
        waker = launcher.spawn(*network.on("hub"), sys.executable, "-P", "-c", WAKER, *address)
        assert waker.wait(60) == 0
        return waker.output()

    def await_packets(count):
        eventually(lambda: card.output().split().count("ff" * 6 + "02000000000a" * 16) >= count)

    # The default address needs a default route, which this network lacks at first.
    assert "cannot be sent to 255.255.255.255:9" in wake()
    assert "problems: {}" in wake("10.77.0.255")
    await_packets(1)
    route = launcher.spawn(*network.on("hub"), "ip", "route", "add", "default", "dev", "hub")
    assert route.wait(60) == 0
    assert "problems: {}" in wake()
    await_packets(2)
