"""A real controller with two services, under valid messages that no agent of ours would send."""

import contextlib
import dataclasses
import http.server
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.controller.router import ACCEPTED
from joulepace.wire.agent_messages import Hello, Orders, Refused, Rejoin, Report
from joulepace.wire.job_messages import JobReply
from joulepace.wire.pool_messages import Borrow, Lent, LentNodes, Profiles, Readings
from joulepace.wire.sockets import Connection
from joulepace.wire.status import Status, StatusQuery

from support.processes import Launcher, eventually
from support.strategies import searching, sound

pytestmark = pytest.mark.slow

ANSWERS = (Orders, Rejoin, Refused, Status, JobReply, Lent, LentNodes, Readings, Profiles)
SERVICE = """
[[service]]
name = "{policy}"
policy = "{policy}"
target_ms = 80
interval_s = 0.05
nodes = ["{node}"]
prometheus = {{url = "{url}", latency_s = "l", requests_per_s = "r", lag_s = 0}}
"""


class Prometheus(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        data = {"resultType": "scalar", "result": [0, "0.05" if self.path[-1] == "l" else "2000"]}
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self.wfile.write(json.dumps({"status": "success", "data": data}).encode())


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Prometheus) as server,
        contextlib.closing(Launcher(tmp_path_factory.mktemp("running"))) as launcher,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        pairs = [("model", "a"), ("isit-tql", "b")]
        services = (SERVICE.format(policy=policy, node=node, url=url) for policy, node in pairs)
        launcher.process = launcher.controller("".join(services))
        launcher.status()
        yield launcher
        server.shutdown()


nodes = st.sampled_from("abc")


@st.composite
def conversations(draw):
    """Draw a `Hello`, followed by reports that fit it and any other messages."""
    hello = draw(sound(Hello))
    hello = dataclasses.replace(
        hello, name=draw(nodes), seat="s", metered_by=draw(st.none() | nodes)
    )
    sent = [hello]
    for message in draw(st.lists(sound(Report) | st.one_of(map(sound, ACCEPTED)), max_size=4)):
        if isinstance(message, Report):
            count = len(hello.clusters)
            message = dataclasses.replace(
                message,
                freqs_khz=(*message.freqs_khz, *[None] * count)[:count],
                utilisation=(*message.utilisation, *[None] * count)[:count],
                metered=tuple(
                    dataclasses.replace(channel, node=draw(nodes)) for channel in message.metered
                ),
            )
        elif isinstance(message, Borrow):
            freqs_khz = {draw(nodes): khz for khz in message.freqs_khz.values()}
            message = dataclasses.replace(message, freqs_khz=freqs_khz)
        sent.append(message)
    return sent


@searching
@given(conversations())
def test_it_goes_on_and_all_that_it_answers_can_be_read(running, sent):
    def next_status():
        assert running.process.poll() is None, running.process.output()[-2000:]
        while envelope := link.receive(0.05):
            if isinstance(envelope.message, Status):
                return envelope.message
        return None

    with contextlib.closing(Connection(running.address, ANSWERS, None)) as link:
        for message in (*sent, StatusQuery()):
            link.send(message)
        status = eventually(next_status)
    assert "report this bug" not in repr(status)
    assert sent[0].name in [node.name for node in status.nodes]
