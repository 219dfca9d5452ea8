"""Every kind of message, valid and damaged, and the parsing of addresses."""

import ipaddress

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.common.address import HostPort, host_port
from joulepace.controller.fleet import MAX_NODES
from joulepace.wire import agent_messages, job_messages, pool_messages, status
from joulepace.wire.codec import Message, MessageError, decode, encode
from joulepace.worker import config
from joulepace.worker.protocol import messages

from support.strategies import altered, damaged, is_clear, searching, sound, values

KINDS = list(
    dict.fromkeys(
        cls
        for module in (agent_messages, status, pool_messages, job_messages, messages, config)
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, Message) and hasattr(cls, "kind")
    )
)
any_message = st.sampled_from(KINDS).flatmap(sound)


@pytest.mark.slow
@searching
@given(any_message)
def test_every_kind_of_message_survives_the_wire(message):
    assert decode(encode(message), KINDS) == message


def check_refused_or_stable(data):
    try:
        message = decode(data, KINDS)
    except MessageError as error:
        verdict = is_clear(error)
    else:
        verdict = decode(encode(message), KINDS) == message
    assert verdict


@searching
@given(any_message, st.data())
def test_a_wrong_value_at_any_depth_is_refused_or_can_be_passed_on(message, data):
    fields = msgpack.unpackb(encode(message))
    wrong = values | st.none() | st.binary(max_size=3)
    check_refused_or_stable(msgpack.packb(data.draw(altered(fields, wrong))))


@searching
@given(any_message.map(encode).flatmap(damaged))
def test_damaged_bytes_are_refused_or_can_be_passed_on(data):
    check_refused_or_stable(data)


def test_a_status_of_the_largest_fleet_fits_and_a_far_longer_list_does_not():
    def status_of(count):
        return status.Status((status.NodeStatus("n", False),) * count, (), {}, ())

    assert len(decode(encode(status_of(MAX_NODES)), KINDS).nodes) == MAX_NODES
    with pytest.raises(MessageError, match="over its limits"):
        decode(msgpack.packb({"v": 1, "kind": "goodbye", "more": [0] * 20_000}), KINDS)


def test_deep_nesting_is_named():
    with pytest.raises(MessageError, match="nested too deeply"):
        decode(b"\x91" * 2000 + b"\x00", KINDS)


@searching
@given(st.ip_addresses(), st.integers(1, 65535), st.sampled_from(["", "tcp://"]))
def test_an_address_reads_back(host, port, scheme):
    address = HostPort(str(host), port)
    assert host_port(f"{scheme}{address}", "tcp") == address
    assert address.is_loopback == host.is_loopback


@searching
@given(st.text("a1.:-_[]*", max_size=8) | st.sampled_from(["[:::]", "a..b", "x" * 64]))
def test_a_host_that_is_taken_is_one_that_sockets_take(host):
    if address := host_port(f"{host}:1", "tcp"):
        host = address.host
        assert ipaddress.ip_address(host) if address.is_ipv6 else host.encode("idna")
