"""Describes what deploy finds on a host before it changes anything."""

import re
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import Name, Rule
from joulepace.wire.key_format import Z85

# What a host says about itself ends up in file names and in a systemd unit, so it is checked.
PlainPath = Annotated[str, Rule("a plain path", re.compile(r"[\w./-]+", re.ASCII).fullmatch)]


@dataclass(frozen=True)
class HostKey:
    """Holds the public part of the agent's key that is on a host."""

    name: Name
    public: Z85
    controller: Z85


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    """Holds all that a plan needs to know about a host."""

    # The suffix of its compiled modules, which names the processor and the Python version.
    extension_suffix: PlainPath
    # The version of its glibc, or empty if it has another C library.
    libc: str
    # The folder of Python's C headers.
    include: str
    has_systemd: bool
    # Those of the requirements that it was asked about which it does not meet.
    missing: tuple[str, ...]
    # The text of each of deploy's files that exists, by its path.
    files: dict[str, str]
    # The SHA-256 of each file of the installed code, by its path in the code's folder.
    code: dict[str, str]
    key: HostKey | None
    governor_files: tuple[PlainPath, ...]
    is_running: bool
    starts_at_boot: bool
