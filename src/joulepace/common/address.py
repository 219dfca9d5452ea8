"""Parses network addresses as users write them."""

import ipaddress
import re
from dataclasses import dataclass

from joulepace.common.errors import InputError
from joulepace.common.schema import Rule

_HOST = r"(?=[A-Za-z0-9])(?:[\w-]{1,63}\.){0,126}[\w-]{1,63}\.?"
_HOST_PORT = re.compile(rf"(?:\[([0-9A-Fa-f:.]+)\]|(\*|{_HOST})):([0-9]{{1,5}})", re.ASCII)


@dataclass(frozen=True)
class HostPort:
    """A host's name or IP address, and a port."""

    host: str
    port: int

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"


def host_port(text: str, scheme: str) -> HostPort | None:
    """Parse `HOST:PORT` or `scheme://HOST:PORT`, and return None if `text` is neither."""
    match = _HOST_PORT.fullmatch(text.removeprefix(f"{scheme}://"))
    if not match or not 0 < int(match[3]) < 65536:
        return None
    host = match[1] or match[2]
    if match[1]:
        try:
            ipaddress.IPv6Address(host)
        except ValueError:
            return None
    # ZeroMQ binds to addresses only, and sockets do not know the star.
    host = {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host.lower(), host)
    return HostPort(host, int(match[3]))


def address_rule(scheme: str, port: int) -> Rule:
    """Return the schema rule for an address. `port` only serves the example in its message."""
    return Rule(
        f'a host and a port, such as "{scheme}://127.0.0.1:{port}"',
        lambda text: host_port(text, scheme),
    )


def control_endpoint(address: str, *, has_keys: bool, insecure: bool) -> str:
    """Return the ZeroMQ endpoint of a controller's address.

    Raises `InputError` for an address off loopback, unless there are keys or `insecure` is set.
    """
    parsed = host_port(address, "tcp")
    if parsed is None:
        raise InputError(
            f"{address!r} is not valid; it must be {address_rule('tcp', 5570).expects}"
        )
    if not (parsed.is_loopback or has_keys or insecure):
        raise InputError(
            f"{address} is not on loopback, so it needs keys: make them with `joulepace keys` and "
            "pass --keys DIR, or pass --insecure on a network that you trust"
        )
    return f"tcp://{parsed}"
