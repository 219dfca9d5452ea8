"""These tests read a real controller's page, metrics and history, beside HAProxy and an agent."""

import contextlib
import json
import os
import socket
import sqlite3

import pytest

from joulepace.controller.store.database import open_store
from joulepace.sim.testbed.processes import free_port

from support.processes import JOULEPACE, eventually, run
from support.web import Scene, get, samples

pytestmark = pytest.mark.slow

ENERGY = "energy_joules_total", "modelled", "xu3"


def scrape(port):
    """Return the metrics, or none while the controller does not serve them."""
    with contextlib.suppress(ConnectionError):
        if (response := get(port, "/metrics")).status == 200:
            return samples(response.text)
    return {}


def test_metrics_and_history_while_it_governs_and_after_it_is_killed(launcher, site):
    port = free_port()
    met = "service_intervals_total", "blog", "met"
    config = f'http = "127.0.0.1:{port}"\n{site.service(["xu3"])}'
    controller = launcher.controller(config)
    agent = launcher.agent("xu3")
    site.keep_busy()
    before = eventually(lambda: scrape(port).get(met))
    # More clients than the server takes at once each leave their request unfinished.
    with contextlib.ExitStack() as stack:
        for _ in range(120):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.sendall(b"GET /metrics HTTP/1.1\r\n")
        eventually(lambda: scrape(port).get(met, 0) >= before + 3)
    site.calm()
    assert eventually(lambda: json.loads(get(port, "/page/history/300").text)["blog"])
    lines = run("history", launcher.folder / "controller.toml").stdout.splitlines()
    assert len(lines) > before + 3

    seen_j = eventually(lambda: scrape(port).get(ENERGY))
    for process in (controller, agent):
        process.kill()
        process.wait()
    # Without the service, only the state file knows of the node.
    controller = launcher.controller(f'http = "127.0.0.1:{port}"')
    assert eventually(lambda: scrape(port))[ENERGY] >= seen_j
    controller.terminate()
    assert controller.wait(30) == 0
    assert "Traceback" not in controller.output()


def test_the_configuration_is_read_once_and_its_retention_limit_is_kept(launcher):
    state = launcher.folder / "state.db"
    with open_store(state) as store:
        scene = Scene(store)
        scene.service("blog", "performance", [scene.node("n")], [1] * 120, 1e9)
    pipe = launcher.folder / "once.toml"
    os.mkfifo(pipe)
    launcher.spawn(*JOULEPACE, "controller", pipe)
    pipe.write_text(f'listen = "{launcher.address}"\nhistory_intervals = 100')
    with contextlib.closing(sqlite3.connect(state)) as database:
        sql = "SELECT min(id), max(id) FROM intervals"
        eventually(lambda: database.execute(sql).fetchall() == [(21, 120)])
