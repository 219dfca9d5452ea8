"""The form of messages on the wire, and the bytes that are refused."""

import dataclasses

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.controller.router import ACCEPTED
from joulepace.wire.agent_messages import ClusterInfo, Hello, Orders, RailReport, Report
from joulepace.wire.codec import MessageError, VersionError, decode, encode
from joulepace.wire.power_limit import LimitReport

HELLO = Hello("n", "s", "r", "board", None, (ClusterInfo("big", (4,), (600_000,), None),))
REPORT = Report(1.5, 3.0, 0.0, (RailReport("a15", None, 3.0),), (None,), (0.5,), 50.0, True, ())
LIMITED = dataclasses.replace(
    REPORT, cgroup_cores={"system.slice/a.service": 0.5}, limit=LimitReport(4.0, "batch", 1.0)
)


def changed(message, **fields):
    return msgpack.packb({**msgpack.unpackb(encode(message)), **fields})


@pytest.mark.parametrize("message", [HELLO, REPORT, LIMITED])
def test_a_message_survives_a_round_trip(message):
    assert decode(encode(message), ACCEPTED) == message


def test_the_form_on_the_wire():
    assert msgpack.unpackb(encode(Orders((np.int32(600_000),), np.float32(0.5)))) == {
        "v": 1,
        "kind": "orders",
        "freqs_khz": [600_000],
        "report_s": 0.5,
        "loans": None,
        "timeouts": {"heartbeat_s": 1.0, "silence_s": 6.0},
        "rule": None,
        "rule_freqs_khz": None,
        "cgroups": [],
        "batch": "normal",
        "limit": None,
        "lifts_limit": False,
        "off_nodes": [],
        "pace_s": None,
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
        changed(REPORT, cgroup_cores={"a/../../x": 1.0}),
        changed(HELLO, name="../x"),
        changed(HELLO, name="a\n"),
    ],
)
def test_a_bad_message_is_refused(data):
    with pytest.raises(MessageError):
        decode(data, ACCEPTED)


@given(st.binary())
def test_noise_is_refused(data):
    with pytest.raises(MessageError):
        decode(data, ACCEPTED)
