"""Which addresses a controller may have, with keys and without."""

import pytest

from joulepace import InputError
from joulepace.common.address import control_endpoint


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
def test_anything_else_needs_keys_or_insecure(host):
    with pytest.raises(InputError, match="needs keys"):
        control_endpoint(f"tcp://{host}:5570", has_keys=False, insecure=False)
    assert control_endpoint(f"tcp://{host}:5570", has_keys=True, insecure=False)
    assert control_endpoint(f"tcp://{host}:5570", has_keys=False, insecure=True)


@pytest.mark.parametrize("address", ["", "host", "udp://127.0.0.1:1", "127.0.0.1:0", "a:70000"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="a host and a port"):
        control_endpoint(address, has_keys=True, insecure=False)
