import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import InputError
from joulepace.common.address import control_endpoint
from joulepace.controller.router import ACCEPTED
from joulepace.wire.agent_messages import ClusterInfo, Hello, Orders, RailReport, Report
from joulepace.wire.codec import MessageError, VersionError, decode, encode

HELLO = Hello("n", "s", "r", "board", None, (ClusterInfo("big", (4,), (600_000,), None),))
REPORT = Report(1.5, 3.0, 0.0, (RailReport("a15", None, 3.0),), (None,), (0.5,), 50.0, True, ())


def changed(message, **fields):
    return msgpack.packb({**msgpack.unpackb(encode(message)), **fields})


@pytest.mark.parametrize("message", [HELLO, REPORT])
def test_a_round_trip(message):
    assert decode(encode(message), ACCEPTED) == message


def test_the_form_on_the_wire():
    assert msgpack.unpackb(encode(Orders((np.int32(600_000),), np.float32(0.5)))) == {
        "v": 1,
        "kind": "orders",
        "freqs_khz": [600_000],
        "report_s": 0.5,
        "loans": None,
    }


def test_keys_from_a_later_release_are_skipped():
    assert decode(changed(REPORT, fan_rpm=3), ACCEPTED) == REPORT


def test_another_version_is_named():
    with pytest.raises(VersionError, match="version 2 met version 1"):
        decode(changed(HELLO, v=2), ACCEPTED)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x91" * 5000 + b"\x00",
        b"\xdd\xff\xff\xff\xff",
        b"\x81\x91\x00\x00",
        b"\xd6\xff\x00",
        encode(REPORT) + b"\x00",
        encode(Orders(None, 1.0)),
        changed(REPORT, v=True),
        changed(REPORT, energy_j=float("nan")),
        changed(REPORT, temperature_c=float("inf")),
        changed(REPORT, energy_j=-1),
        changed(REPORT, energy_j=1e308),
        changed(REPORT, problems=["\x1b[2J"]),
        changed(HELLO, name="a; shutdown sessions"),
        changed(HELLO, name="../x"),
        changed(HELLO, name="a\n"),
    ],
)
def test_bad_messages(data):
    with pytest.raises(MessageError):
        decode(data, ACCEPTED)


@given(st.binary())
def test_noise_is_refused(data):
    with pytest.raises(MessageError):
        decode(data, ACCEPTED)


@pytest.mark.parametrize(
    ("address", "endpoint"),
    [
        ("127.0.0.1:5570", "tcp://127.0.0.1:5570"),
        ("tcp://localhost:1", "tcp://127.0.0.1:1"),
        ("tcp://[::1]:5570", "tcp://[::1]:5570"),
    ],
)
def test_loopback_needs_no_keys(address, endpoint):
    assert control_endpoint(address, has_keys=False, insecure=False) == endpoint


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "192.0.2.1", "127.0.0.1.example"])
def test_anything_else_needs_keys_or_a_waiver(host):
    with pytest.raises(InputError, match="needs keys"):
        control_endpoint(f"tcp://{host}:5570", has_keys=False, insecure=False)
    assert control_endpoint(f"tcp://{host}:5570", has_keys=True, insecure=False)
    assert control_endpoint(f"tcp://{host}:5570", has_keys=False, insecure=True)


@pytest.mark.parametrize("address", ["", "host", "udp://127.0.0.1:1", "127.0.0.1:0", "a:70000"])
def test_bad_addresses(address):
    with pytest.raises(InputError, match="a host and a port"):
        control_endpoint(address, has_keys=True, insecure=False)
