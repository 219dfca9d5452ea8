"""The `[[node]]` table of the controller's configuration, which docs/switches.md describes."""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from joulepace.common.address import HostPort, host_port
from joulepace.common.errors import InputError
from joulepace.common.schema import FieldError, Name, NonNegative, OneOf, Rule, Text, whole
from joulepace.controller.power.models import MODELS

_DEFAULT_PORTS = {"http": 80, "https": 443}
_WAKE_ON_LAN_PORT = 9
_MAX_PASSWORD_BYTES = 1024


def _with_port(text: str, scheme: str, default_port: int) -> HostPort | None:
    return host_port(text, scheme) or host_port(f"{text}:{default_port}", scheme)


def _origin(url: str) -> str | None:
    """Return a URL or a bare host in one spelling, or None if it has more than a host and port."""
    scheme, _, rest = url.lower().rpartition("://")
    scheme = scheme or "http"
    if scheme not in _DEFAULT_PORTS or "*" in rest:
        return None
    address = _with_port(rest.removesuffix("/"), scheme, _DEFAULT_PORTS[scheme])
    if address is None:
        return None
    return f"{scheme}://{address}".removesuffix(f":{_DEFAULT_PORTS[scheme]}")


def _mac_bytes(text: str) -> bytes | None:
    # Some systems print an address without the leading zero of each byte.
    if re.fullmatch(r"[0-9a-f]{1,2}([:\- ][0-9a-f]{1,2}){5}", text, re.IGNORECASE):
        return bytes(int(part, 16) for part in re.split(r"[:\- ]", text))
    digits = re.sub(r"[:.-]", "", text)
    return bytes.fromhex(digits) if re.fullmatch(r"[0-9a-fA-F]{12}", digits) else None


def _broadcast_address(text: str) -> HostPort | None:
    address = _with_port(text, "udp", _WAKE_ON_LAN_PORT)
    return None if address is None or address.is_ipv6 or "*" in text else address


@dataclass(frozen=True)
class PlugSettings:
    """These are the settings in `[node.plug]`. They never hold the password itself."""

    model: Annotated[str, OneOf(tuple(MODELS))]
    url: str
    channel: Annotated[int, whole(0, 31)] = 0
    user: Name = "admin"
    password_file: Text | None = None
    # This lets the plug cut a board that is running.
    hard_off: bool = False
    meter: bool = True
    # A halted board draws at most this. A stock Raspberry Pi 5 draws up to 1.8 W.
    halted_w: NonNegative = 2.0

    def __post_init__(self) -> None:
        # A `Rule` would quote the URL, and with it a password that someone has put there.
        if _origin(self.url) is None:
            raise FieldError(
                'not valid; it must be a host or a URL such as "http://192.168.1.50", with no '
                "path; a password belongs in `password_file`",
                "url",
            )

    @property
    def origin(self) -> str:
        """Return the URL with its scheme, and without a slash at its end."""
        origin = _origin(self.url)
        assert origin
        return origin

    @property
    def outlet(self) -> tuple[str, int]:
        """Return what tells this outlet from all others."""
        return self.origin, self.channel

    def read_password(self) -> str | None:
        """Return the first line of `password_file`, if there is one. Raises `InputError`."""
        if self.password_file is None:
            return None
        try:
            with Path(self.password_file).open("rb") as file:
                password = file.readline(_MAX_PASSWORD_BYTES).decode("utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise InputError(f"{self.password_file} cannot be read: {error.strerror}") from None
        except UnicodeError:
            password = ""
        if not password:
            raise InputError(f"{self.password_file} must have the password on line 1, in UTF-8")
        return password


@dataclass(frozen=True)
class WakeOnLanSettings:
    """These are the settings in `[node.wake_on_lan]`."""

    mac: Annotated[str, Rule('a MAC address, such as "00:1e:06:aa:bb:cc"', _mac_bytes)]
    address: Annotated[
        str,
        Rule(
            'an IPv4 broadcast address and perhaps a port, such as "192.168.1.255:9"',
            _broadcast_address,
        ),
    ] = f"255.255.255.255:{_WAKE_ON_LAN_PORT}"

    @property
    def mac_bytes(self) -> bytes:
        """Return the six bytes of the MAC address."""
        mac = _mac_bytes(self.mac)
        assert mac
        return mac

    @property
    def destination(self) -> HostPort:
        """Return where the magic packet is sent."""
        address = _broadcast_address(self.address)
        assert address
        return address


@dataclass(frozen=True)
class NodeSettings:
    """These are the settings in one `[[node]]`."""

    name: Name
    plug: PlugSettings | None = None
    wake_on_lan: WakeOnLanSettings | None = None

    @property
    def can_wake(self) -> bool:
        """Return whether the node can be woken without a `wake` command."""
        return bool(self.plug or self.wake_on_lan)

    @property
    def can_cut_power(self) -> bool:
        """Return whether the node can be switched off without a `power_off` command."""
        return bool(self.plug and self.plug.hard_off)

    def with_paths_from(self, folder: Path) -> "NodeSettings":
        """Return the same settings, with a relative `password_file` taken from `folder`."""
        if not (self.plug and self.plug.password_file):
            return self
        plug = dataclasses.replace(self.plug, password_file=str(folder / self.plug.password_file))
        return dataclasses.replace(self, plug=plug)

    def describe(self) -> str:
        """Return how the node is switched, in one line without its name."""
        parts = []
        if plug := self.plug:
            metered = ", metered" if plug.meter else ""
            cut = "may cut the running board" if plug.hard_off else "cut once the board has halted"
            parts.append(
                f"{plug.model} plug at {plug.origin}, channel {plug.channel}{metered}, {cut}"
            )
        if wake := self.wake_on_lan:
            parts.append(f"Wake-on-LAN for {wake.mac_bytes.hex(':')} to {wake.destination}")
        return "; ".join(parts) or "no plug and no Wake-on-LAN"


def check_nodes(nodes: Sequence[NodeSettings]) -> None:
    """Raise `FieldError` if a name, a MAC address or an outlet is used twice."""
    owners: dict[Hashable, str] = {}

    def claim(node: NodeSettings, thing: Hashable, problem: str, *path: str) -> None:
        if thing in owners:
            raise FieldError(problem.format(owners[thing]), "node", f"[{node.name}]", *path)
        owners[thing] = node.name

    for node in nodes:
        claim(node, node.name, "{} has two [[node]] tables; join them", "name")
        if node.plug:
            problem = "this outlet is also that of {}; check `url` and `channel`"
            claim(node, node.plug.outlet, problem, "plug")
        if node.wake_on_lan:
            problem = "this address is also that of {}; give each node its own"
            claim(node, node.wake_on_lan.mac_bytes, problem, "wake_on_lan", "mac")
