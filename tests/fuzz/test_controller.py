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
from joulepace.wire import agent_messages as messages
from joulepace.wire import job_messages as runs
from joulepace.wire import pool_messages as lending
from joulepace.wire.sockets import Connection

from support.processes import Launcher, eventually
from support.strategies import searching, sound

ANSWERS = (
    *(messages.Orders, messages.Rejoin, messages.Refused, messages.Status, runs.JobReply),
    *(lending.Lent, lending.LentNodes, lending.Readings, lending.Profiles),
)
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
def rack(tmp_path_factory):
    with (
        http.server.HTTPServer(("127.0.0.1", 0), Prometheus) as server,
        contextlib.closing(Launcher(tmp_path_factory.mktemp("rack"))) as launcher,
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
def visits(draw):
    """A greeting, reports that fit it, and anything else."""
    hello = draw(sound(messages.Hello))
    hello = dataclasses.replace(
        hello, name=draw(nodes), seat="s", metered_by=draw(st.none() | nodes)
    )
    said = [hello]
    for message in draw(
        st.lists(sound(messages.Report) | st.one_of(map(sound, ACCEPTED)), max_size=4)
    ):
        if isinstance(message, messages.Report):
            count = len(hello.clusters)
            message = dataclasses.replace(
                message,
                freqs_khz=(*message.freqs_khz, *[None] * count)[:count],
                utilisation=(*message.utilisation, *[None] * count)[:count],
                metered=tuple(
                    dataclasses.replace(each, node=draw(nodes)) for each in message.metered
                ),
            )
        elif isinstance(message, lending.Borrow):
            wishes = {draw(nodes): each for each in message.freqs_khz.values()}
            message = dataclasses.replace(message, freqs_khz=wishes)
        said.append(message)
    return said


@searching
@given(visits())
def test_it_goes_on_and_all_that_it_answers_can_be_read(rack, said):
    def next_status():
        assert rack.process.poll() is None, rack.process.output()[-2000:]
        while envelope := link.receive(0.05):
            if isinstance(envelope.message, messages.Status):
                return envelope.message
        return None

    with contextlib.closing(Connection(rack.address, ANSWERS, None)) as link:
        for message in (*said, messages.StatusQuery()):
            link.send(message)
        status = eventually(next_status)
    assert "report this bug" not in repr(status)
    assert said[0].name in [node.name for node in status.nodes]
