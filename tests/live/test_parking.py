"""These tests park nodes and reload settings, with a real controller, agents and HAProxy."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from joulepace.controller.sources.haproxy.servers import Servers
from joulepace.sim.testbed.mock_fleet import big_cluster

from support.processes import eventually

pytestmark = pytest.mark.slow

NODES = ["a", "b", "c"]


def states(site):
    servers = Servers(str(site.socket), "blog", 2).read()
    return {name: server.admin for name, server in servers.items()}


@pytest.fixture
def start(launcher, open_site):
    """Give a function that starts three lightly loaded nodes, for a `[service.parking]` table.

    It returns the site, and a function that starts a controller.
    """
    stop = threading.Event()
    clusters = [big_cluster(launcher.folder / name) for name in NODES]

    def load_boards():
        while not stop.wait(0.005):
            for cluster in clusters:
                cluster.add_work(0.0005)

    thread = threading.Thread(target=load_boards)
    thread.start()

    def start(parking, **options):
        site = open_site(servers=NODES, **options)
        site.keep_busy()
        for name in NODES:
            launcher.agent(name)
        text = site.service(NODES, policy="model") + f"[service.parking]\n{parking}"
        return site, lambda *flags: launcher.controller(text, *flags)

    yield start
    stop.set()
    thread.join()


def test_idled_nodes_come_back_at_exit_and_after_a_kill_and_the_operators_stay_out(start, launcher):
    site, controller = start("")
    site.ask("set server blog/c state drain")
    parked = {"a": "ready", "b": "drain", "c": "drain"}
    first = controller()
    eventually(lambda: states(site) == parked)
    launcher.node("b", lambda node: node.freqs_khz == (200_000, 200_000))
    assert launcher.status().services[0].parked == {"b": "idle"}
    first.terminate()
    assert first.wait(20) == 0
    assert states(site) == {**parked, "b": "ready"}
    second = controller()
    eventually(lambda: states(site) == parked)
    second.kill()
    second.wait()
    # Even a controller without parking brings the node back.
    launcher.controller(site.service(NODES))
    eventually(lambda: states(site) == {**parked, "b": "ready"})


def test_a_node_that_was_parked_under_a_lost_state_file_is_pointed_out(start, launcher):
    site, controller = start("min_nodes = 2")
    first = controller()
    eventually(lambda: states(site)["c"] == "drain")
    first.kill()
    first.wait()
    for path in launcher.folder.glob("*.db*"):
        path.unlink()
    controller()

    def warnings(service):
        return [text for text in service.problems if "not on record as parked" in text]

    [warning] = warnings(launcher.service(warnings))
    assert "parked: c;" in warning
    # A drain that the controller sees happen is the operator's.
    site.ask("set server blog/a state drain")
    site.ask(warning.split("`")[1])
    launcher.service(lambda service: not warnings(service))
    assert states(site) == {"a": "drain", "b": "ready", "c": "ready"}


def test_a_frontend_may_have_the_name_of_its_backend(start, launcher):
    site, controller = start("min_nodes = 2", frontend="{}")
    controller()
    launcher.service(lambda service: service.parked == {"c": "idle"} and service.requests)
    assert states(site) == {"a": "ready", "b": "ready", "c": "drain"}


def test_a_new_host_name_is_not_taken_for_maintenance(open_site, launcher):
    site = open_site(servers=NODES)
    path = launcher.folder / "haproxy.cfg"
    text = path.read_text().replace("server b 127.0.0.1", "server b localhost")
    text = text.replace("check inter", "resolvers dns resolve-prefer ipv4 check inter")
    # Nothing answers on this port, and HAProxy keeps the address that it has meanwhile.
    path.write_text(f"{text}resolvers dns\n nameserver silent 127.0.0.1:{site.log_port}\n")
    site.reload()
    assert "changed" in site.ask("set server blog/b fqdn other.invalid")
    assert states(site)["b"] == "ready"
    Servers(str(site.socket), "blog", 2).set("b", "drain")
    assert states(site)["b"] == "drain"


def test_parked_nodes_come_back_while_the_governor_has_the_service(start, launcher):
    site, controller = start("")
    process = controller()
    eventually(lambda: "drain" in states(site).values())
    path = launcher.folder / "controller.toml"
    path.write_text(path.read_text().replace("target_ms", 'mode = "watch"\ntarget_ms'))
    process.send_signal(signal.SIGHUP)
    launcher.service(lambda service: service.mode == "watching" and not service.parked)
    assert states(site) == dict.fromkeys(NODES, "ready")
    launcher.node("c", lambda node: not node.leased)


def test_power_commands_run_and_no_request_is_cut(start, launcher):
    def recording(word):
        return [
            sys.executable,
            "-c",
            f"import sys; open(sys.argv[1], 'a').write('{word} ')",
            "{node}.power",
        ]

    site, controller = start(
        f"power_off = {recording('off')!r}\nwake = {recording('on')!r}\nmin_nodes = 2"
    )
    process = controller()
    record = launcher.folder / "c.power"

    def keep_asking(user):
        statuses = []
        deadline_s = time.monotonic() + 30
        while not record.exists() and time.monotonic() < deadline_s:
            statuses.append(site.get(200, 20))
        return statuses

    with ThreadPoolExecutor(4) as users:
        assert {status for seen in users.map(keep_asking, range(4)) for status in seen} == {200}
    eventually(lambda: record.exists() and record.read_text() == "off ")
    assert states(site) == {"a": "ready", "b": "ready", "c": "maint"}
    process.terminate()
    assert process.wait(20) == 0
    assert (record.read_text(), states(site)) == ("off on ", dict.fromkeys(NODES, "ready"))
    eventually(lambda: Servers(str(site.socket), "blog", 2).read()["c"].healthy)


def test_a_socket_without_the_right_to_park_is_pointed_out(start, launcher):
    site, controller = start("", level="operator")
    controller()
    launcher.service(lambda service: any("level admin" in text for text in service.problems))
    assert states(site) == dict.fromkeys(NODES, "ready")


def test_a_reload_during_the_start_does_not_end_the_controller(launcher):
    def catches_hang_ups():
        status = Path(f"/proc/{controller.pid}/status").read_text()
        return int(status.partition("SigCgt:")[2].split()[0], 16) & 1 << (signal.SIGHUP - 1)

    controller = launcher.controller()
    eventually(catches_hang_ups)
    controller.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in controller.output() or controller.poll() is not None)
    assert controller.poll() is None


def test_a_reload_changes_the_target_and_a_bad_one_changes_nothing(launcher, site):
    site.keep_busy()
    controller = launcher.controller(site.service(["a"], policy="pegasus"))
    launcher.agent("a")
    launcher.service(lambda service: service.freq_khz and service.freq_khz < 2_000_000)
    path = launcher.folder / "controller.toml"
    text = path.read_text()

    def reload(old, new):
        path.write_text(text.replace(old, new))
        controller.send_signal(signal.SIGHUP)

    for old, new, problem in [
        ("= 500", "= -1", "target_ms: -1"),
        ("= 0.2", "= 5", "takes a restart"),
    ]:
        reload(old, new)
        eventually(lambda: any(problem in text for text in launcher.status().problems))  # noqa: B023
        assert launcher.status().services[0].target_ms == 500
    reload("= 500", "= 1")
    service = launcher.service(lambda service: "even full speed" in str(service.problems))
    assert (service.target_ms, service.freq_khz, launcher.status().problems) == (1, 2_000_000, ())
