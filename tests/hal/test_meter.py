"""SmartPower meters: their lines, and the driver against real pseudo-terminals."""

import contextlib
import dataclasses
import itertools
import math
import socket

import pytest
import serial
from hypothesis import given
from hypothesis import strategies as st

from joulepace import board_configs
from joulepace.agent.telemetry import Telemetry
from joulepace.hal import linux
from joulepace.hal.sensors.smartpower import Decoder
from joulepace.hal.sensors.smartpower_meter import SmartPowerMeter
from joulepace.hal.spec import MeterSpec

from support.meter import line_3
from support.processes import eventually
from support.sysfs import Tree

HEAD = b"0000012000,19012,0301,05722,0,05102,0950,04846,1,"
BOTH = b"0000012010,19004,1105,20999,0,05071,2980,15111,1,02,05098,0612,03119,1,00,cc,10"
ZERO_SUM = b"0000012290,19012,0301,05722,0,05102,0950,04846,1,00,00000,0000,00000,0,00,%s,1a"
FIRMWARES = {
    "1.2": (HEAD + b"ff,00000,0000,00000,0,ff\n\r", (4.846, 0)),
    "1.3 to 1.5": (HEAD + b"0,00000,0000,00000,0,0\n\r", (4.846, 0)),
    "1.6": (HEAD + b"00,00000,0000,00000,0,00\n\r", (4.846, 0)),
    "1.7": (HEAD + b"00,00000,0000,00000,0,00,0b,11\n\r", (4.846, 0)),
    "1.7 with its NUL": (BOTH + b"\n\r\0", (15.111, 3.119)),
    "1.9, a sum of zero": (ZERO_SUM % b"100" + b"\r\n", (4.846, 0)),
    "2.2, a sum of zero": (ZERO_SUM % b"00" + b"\r\n", (4.846, 0)),
    "2.2": (BOTH + b"\r\n", (15.111, 3.119)),
    "outputs off": (
        b"0000815169,15296,0036,00550,0,00000,0000,00000,0,00,00000,0000,00000,0,00,14,12\r\n",
        (0, 0),
    ),
}


class Reader:
    """Runs the driver on a clock of the test's own."""

    def __init__(self, port, model="smartpower3", **keys):
        self.feed = SmartPowerMeter(MeterSpec(model, str(port), **keys))
        self.now_s = 0.0
        self.after(0)

    def after(self, seconds):
        self.now_s += seconds
        self.feed.refresh(self.now_s)
        powers_w = [cell.power_w for cell in self.feed.cells.values()]
        return None if any(map(math.isnan, powers_w)) else pytest.approx(powers_w)

    @property
    def problem(self):
        return str(self.feed.problem)


@pytest.fixture
def read():
    with contextlib.ExitStack() as stack:

        def start(*args, **keys):
            reader = Reader(*args, **keys)
            stack.callback(reader.feed.close)
            return reader

        yield start


@pytest.mark.parametrize(("line", "powers_w"), FIRMWARES.values(), ids=FIRMWARES)
def test_every_firmwares_lines(meter, read, line, powers_w):
    reader = read(meter.link, ch0="a", ch1="b")
    for _ in range(2):
        meter.send(line)
        assert reader.after(2) == list(powers_w)


def test_no_single_damaged_byte_gives_a_wrong_reading():
    for index in range(len(BOTH)):
        for damage in (b"", b"7", b"\xff", b",", b"\n"):
            line = BOTH[:index] + damage + BOTH[index + 1 :] + b"\r\n"
            assert Decoder("smartpower3").feed(line) in ([], [(15.111, 3.119)])


@given(st.binary(max_size=600), st.lists(st.integers(0, 900)))
def test_lines_are_found_after_any_noise_however_the_bytes_are_cut(noise, cuts):
    data = noise + b"\n" + b">>> Unknown command <<<\n\r" + line_3(1000) + line_3(2000)
    edges = [0, *sorted(cuts), len(data) + 900]
    decoder = Decoder("smartpower3")
    pieces = (data[start:stop] for start, stop in itertools.pairwise(edges))
    assert [reading for piece in pieces for reading in decoder.feed(piece)] == [(1, 0), (2, 0)]


def test_half_a_line_waits_for_the_rest(meter, read):
    reader = read(meter.link, "smartpower2")
    meter.send(b"Connected to server\r\n5.123,0.")
    assert reader.after(0.5) is None
    meter.send(b"850,4.355,0.012\r\n")
    assert reader.after(0.5) == [4.355]
    assert reader.feed.cells[0].period_s == 1


def test_the_lines_of_one_period_are_averaged_and_nothing_is_written(meter, read):
    reader = read(meter.link)
    meter.send(line_3(1000) + line_3(2000) + line_3(6000))
    assert reader.after(0.05) == [3]
    reader.feed.close()
    assert meter.received() == b""


def test_the_modem_lines_never_pass_through_a_reset(meter, read, monkeypatch):
    """A pseudo-terminal has none, so pyserial's last step is replaced. Linux raises both."""
    states = [{"dtr": True, "rts": True}]
    for name in states[0]:

        def update(port, name=name):
            states.append(states[-1] | {name: getattr(port, name)})

        monkeypatch.setattr(serial.Serial, f"_update_{name}_state", update)
    read(meter.link)
    assert {"dtr": False, "rts": True} not in states
    assert states[-1] == {"dtr": False, "rts": False}


def test_endless_noise_is_blamed_on_the_baud_rate(meter, read):
    reader = read(meter.link)
    for _ in range(8):
        meter.send(b"\xf8\x80" * 500)
        assert reader.after(0.5) is None
    assert "baud rate is 115200" in reader.problem
    meter.send(b"\n" + line_3(5000))
    assert (reader.after(0.5), reader.feed.problem) == ([5], None)


def test_a_reading_lasts_only_as_long_as_the_meters_interval(meter, read):
    reader = read(meter.link)
    for _ in range(6):
        meter.send(line_3(5000))
        reader.after(0.1)
    assert reader.feed.cells[0].period_s == pytest.approx(0.1)
    assert (reader.after(0.2), reader.after(0.3)) == ([5], None)
    reader.after(3)
    assert "front panel" in reader.problem


def test_the_port_is_not_shared(meter, read):
    first, second = read(meter.link), read(meter.link)
    assert "another program has it" in second.problem
    first.feed.close()
    second.after(1)
    meter.send(line_3(5000))
    assert second.after(0.05) == [5]


def test_an_absent_port_is_tried_ever_more_rarely(tmp_path, read, monkeypatch):
    reader = read(tmp_path / "absent")
    assert "it is not there" in reader.problem
    tries_s = []
    real = serial.serial_for_url
    monkeypatch.setattr(
        serial, "serial_for_url", lambda *a, **k: tries_s.append(reader.now_s) or real(*a, **k)
    )
    for _ in range(100):
        reader.after(0.25)
    assert tries_s == [0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 23.75]


def test_unplugging_is_a_gap_and_the_meter_outranks_the_boards_sensors(meter, tmp_path):
    spec = dataclasses.replace(
        board_configs.load("odroid-xu3"), meter=(MeterSpec("smartpower3", str(meter.link)),)
    )
    board = linux.open_board(Tree(tmp_path / "root").root, spec)
    telemetry = Telemetry(board)

    def report_at(now_s, power_mw=None):
        if power_mw is not None:
            meter.send(line_3(power_mw))
        board.feeds[0].refresh(now_s)
        telemetry.sampler.sample(now_s)
        report = telemetry.report(leased=False, problems=[])
        return report.power_w, report.energy_j, report.gap_s

    with contextlib.closing(board.feeds[0]):
        report_at(0)
        report_at(0, 8000)
        assert report_at(1, 8000) == (8, 8, 0)
        meter.unplug()
        assert report_at(2) == (None, 8, 1)
        assert "unplugged" in telemetry.report(False, []).problems[0]
        meter.plug_in()
        report_at(3)
        report_at(4, 6000)
        assert report_at(5, 6000) == (6, 14, 3)
        assert telemetry.report(False, []).problems == ()
        assert report_at(6, 0) == (None, 14, 4)
        assert "is off, or feeds nothing" in telemetry.report(False, []).problems[0]


@pytest.mark.slow
def test_a_smartpower_2_over_tcp(read):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reader = read(f"socket://127.0.0.1:{server.getsockname()[1]}", "smartpower2")
        with server.accept()[0] as connection:
            connection.sendall(b"5.123,0.850,4.355,0.012\r\n")
            eventually(lambda: reader.after(0) == [4.355])
        eventually(lambda: reader.after(0) is None)
