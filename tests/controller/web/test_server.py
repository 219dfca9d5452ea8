"""Who gets an answer, and what clients can cost."""

import contextlib
import socket
import sqlite3

import pytest

from joulepace import JoulepaceError
from joulepace.common.address import HostPort
from joulepace.controller.store.queries import MAX_POINTS, read_series
from joulepace.controller.web import app as site
from joulepace.controller.web import server

from support.processes import eventually
from support.web import Stage, get


@pytest.fixture
def stage(varied):
    with Stage(**vars(varied), http_hosts=("Pace.example.org",)) as stage:
        yield stage


def connect(stage):
    return socket.create_connection(("127.0.0.1", stage.port), timeout=30)


def exchange(stage, request):
    with connect(stage) as link, link.makefile("rb") as answer:
        link.sendall(request)
        return answer.read()


def test_only_our_own_host_names_are_served(stage):
    ours = ["localhost:80", "LOCALHOST.", "127.0.0.1", "[::1]:9570", "pace.example.org:443"]
    others = [
        "example.org",
        "localhost.example.org",
        "127.0.0.1.example.org:9570",
        "[localhost]",
        "",
    ]
    statuses = {host: get(stage.port, "/metrics", Host=host).status for host in ours + others}
    assert statuses == dict.fromkeys(ours, 200) | dict.fromkeys(others, 403)
    assert "http_hosts" in get(stage.port, "/", Host="example.org").text
    # As HAProxy's health checks ask.
    assert exchange(stage, b"GET /healthz HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\nok\n")


def test_it_only_reads_and_only_its_own_files(stage):
    assert {get(stage.port, "/", method).status for method in ("POST", "PUT", "DELETE")} == {405}
    strangers = ["/../site.py", "/__init__.py", "/state.db", "/page/history/1"]
    assert {get(stage.port, path).status for path in strangers} == {404}
    page = get(stage.port, "/?from=bookmark")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    head = exchange(stage, b"HEAD / HTTP/1.0\r\n\r\n")
    assert head.endswith(b"\r\n\r\n")
    assert f"Content-Length: {len(page.text.encode())}\r\n".encode() in head


def test_a_bad_request_is_refused(stage):
    assert exchange(stage, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    endless = b"GET / HTTP/1.1\r\nCookie: ".ljust(server.MAX_REQUEST_BYTES + 1, b"a")
    assert exchange(stage, endless).startswith(b"HTTP/1.1 431")


def test_idle_clients_make_room_for_others_and_are_dropped_in_the_end(stage, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 5)
    for name in ("REQUEST_TIMEOUT_S", "CONNECTION_TIMEOUT_S"):
        monkeypatch.setattr(server, name, 1000)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(stage)) for _ in range(20)]
        idle[-1].sendall(b"GET /heal")
        assert get(stage.port, "/healthz").status == 200
        assert [link.recv(1) for link in idle[:16]] == [b""] * 16
        idle[-1].sendall(b"thz HTTP/1.0\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 0.05)
    assert exchange(stage, b"GET /heal") == b""


def test_many_clients_cost_the_control_loop_one_snapshot(stage, monkeypatch):
    for name in ("FRESH_S", "MAX_FRESH_S"):
        monkeypatch.setattr(site, name, 1000)
    assert (get(stage.port, "/healthz").status, stage.taken) == (200, 0)
    assert {get(stage.port, f"/metrics?{at}").status for at in range(10)} == {200}
    assert stage.taken == 1


def test_a_stalled_control_loop_is_not_healthy(stage):
    stage.is_stalled = True

    def is_refused():
        stage.clock_s += 4
        return get(stage.port, "/healthz").status == 503

    eventually(is_refused)
    assert (get(stage.port, "/metrics").status, get(stage.port, "/").status) == (503, 200)
    stage.is_stalled = False
    eventually(lambda: get(stage.port, "/healthz").status == 200)


def test_a_fault_in_a_snapshot_stays_with_the_page(stage, varied, caplog):
    stage.snapshot = ZeroDivisionError()
    assert get(stage.port, "/page/now").status == 500
    assert "ZeroDivisionError" in caplog.text
    stage.snapshot = varied.snapshot
    eventually(lambda: get(stage.port, "/page/now").status == 200)


def test_a_port_in_use_is_explained(stage):
    with (
        pytest.raises(JoulepaceError, match="give `http` a free port"),
        server.serve(HostPort("127.0.0.1", stage.port), None),
    ):
        pass


def test_a_long_history_is_thinned_and_keeps_its_one_miss(varied, tmp_path):
    path = tmp_path / "long.db"
    path.write_bytes(varied.state.read_bytes())
    rows = [(1e9 + 20 * at, 900 if at == 4000 else 50) for at in range(5000)]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executemany(
            "INSERT INTO intervals VALUES (NULL, 'blog', 'model', ?, 20, 'valid', 1, 1, 0, ?, 80,"
            " NULL, 600000, NULL, NULL, '')",
            rows,
        )
    # The scene's own intervals are now in the future, as after a clock that was set back.
    points = read_series(path, {"blog": 20}, 86_400)["blog"]
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS + 1
    assert sum(each["intervals"] for each in points) == 86_400 / 20 + 1
    assert [each["worst_ms"] for each in points if each["missed"]] == [900]
    assert {each["power_w"] for each in points} == {None}
