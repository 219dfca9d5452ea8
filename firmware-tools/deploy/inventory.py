"""Reads the inventory, which is the TOML file that lists the hosts to deploy to."""

import dataclasses
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from joulepace import board_configs
from joulepace.common.address import address_rule, host_port
from joulepace.common.errors import InputError
from joulepace.common.files import TOML_FORMAT, FilePath, TomlFormat, load_toml, named_path
from joulepace.common.schema import FieldError, Name, OneOf, Rule, Text

DEBIAN_PYTHON = "/usr/bin/python3"


def _is_plain_absolute(text: str) -> bool:
    first, *parts = text.removesuffix("/").split("/")
    return bool(parts) and not first and not {"", ".", ".."} & set(parts) and text.isprintable()


def _is_worker_count(value: object) -> bool:
    if isinstance(value, str):
        return value.lower() == "all"
    return type(value) is int and 0 <= value <= 1024


HostPath = Annotated[
    str, Rule('a full path on the host, such as "/home/me/trial"', _is_plain_absolute)
]
_USER = r"(\w[\w.@-]*@)?"
_HOST = r"\w[\w.-]*"
_IPV6 = r"[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*"
# ssh would take a leading dash for an option, and may pass the rest to a ProxyCommand's shell.
Destination = Annotated[
    str,
    Rule(
        'what ssh takes: "HOST", "USER@HOST" or "ssh://USER@HOST:PORT"',
        re.compile(
            rf"{_USER}({_HOST}|{_IPV6}(%\w+)?)|ssh://{_USER}({_HOST}|\[{_IPV6}\])(:\d+)?", re.ASCII
        ).fullmatch,
    ),
]
WorkerCount = Annotated[object, Rule('a whole number up to 1024, or "all"', _is_worker_count)]


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """Holds the keys that `[defaults]` and each host may have. An absent key is None."""

    board: FilePath | None = None
    mock: Annotated[str, OneOf(board_configs.names())] | None = None
    workers: WorkerCount | None = None
    options: tuple[Text, ...] | None = None
    root: HostPath | None = None
    prefix: HostPath | None = None
    python: HostPath | None = None


@dataclass(frozen=True, kw_only=True)
class Host(HostSettings):
    """Describes one machine to deploy to, as a `[[host]]` table does."""

    name: Name
    ssh: Destination | None = None

    @property
    def destination(self) -> str:
        """Return the argument for `ssh`."""
        return self.ssh or self.name

    @property
    def interpreter(self) -> str:
        """Return the path of the host's Python."""
        return self.python or DEBIAN_PYTHON

    @property
    def board_file(self) -> Path | None:
        """Return the path of the user's own board file, if the host has one."""
        return Path(self.board) if self.board and board_configs.is_path(self.board) else None


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """Holds the contents of an inventory file."""

    format: TomlFormat = TOML_FORMAT
    controller: Annotated[str, address_rule("tcp", 5570)]
    keys: FilePath
    ssh_config: FilePath | None = None
    defaults: HostSettings = field(default_factory=HostSettings)
    host: Annotated[tuple[Host, ...], Rule("one [[host]] table or more, each with a name", len)]

    def __post_init__(self) -> None:
        address = host_port(self.controller, "tcp")
        if address and address.host in ("0.0.0.0", "::"):
            raise FieldError("it must be the address at which the hosts reach it", "controller")


# These options come from other keys, since `joulepace restore` has to be given the same ones.
_SET_BY_DEPLOY = re.compile(r"--(controller|name|board|mock|root|state-dir|worker.*|keys)(=.*)?")


def load_inventory(path: Path) -> Inventory:
    """Read and check an inventory, and fill in each host's defaults.

    Relative paths start at the file's folder.
    """
    inventory = load_toml(path, Inventory)
    folder = path.absolute().parent

    def resolve(text: str) -> str:
        return str(folder / named_path(text))

    hosts: dict[str, Host] = {}
    machines: dict[tuple[str, str | None], Host] = {}
    check_board = functools.cache(board_configs.load)
    for host in inventory.host:
        defaults = vars(inventory.defaults)
        inherited = {key: value for key, value in defaults.items() if getattr(host, key) is None}
        host = dataclasses.replace(host, **inherited)
        if isinstance(host.workers, str):
            host = dataclasses.replace(host, workers=host.workers.lower())
        if host.board_file:
            host = dataclasses.replace(host, board=resolve(str(host.board_file)))
        try:
            if host.name in hosts:
                raise InputError("it appears twice; give each host its own name")
            hosts[host.name] = host
            other = machines.setdefault((host.destination, host.prefix), host)
            if other is not host:
                raise InputError(
                    f"it is the same machine as {other.name}, and a machine has one agent"
                )
            _check_host(host)
            if host.board:
                check_board(host.board)
        except InputError as error:
            raise InputError(f"{path}: host[{host.name}]: {error}") from None
    return dataclasses.replace(
        inventory,
        keys=resolve(inventory.keys),
        ssh_config=resolve(inventory.ssh_config) if inventory.ssh_config else None,
        host=tuple(hosts.values()),
    )


def _check_host(host: Host) -> None:
    if host.board and host.mock:
        raise InputError("board is for real hardware and mock replaces it; give only one")
    if host.workers and host.prefix:
        raise InputError(
            "under a prefix, workers would run as the agent's user and could read its key; "
            "leave out workers or prefix"
        )
    for word in host.options or ():
        if _SET_BY_DEPLOY.fullmatch(word):
            raise InputError(f"options: deploy sets {word} itself, from the inventory's other keys")
