"""What is known of a host, and the steps that can be taken there."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from joulepace.common.schema import Name, Rule
from joulepace.wire.keys import Z85

# What a host says about itself ends up in file names and in a unit.
PlainPath = Annotated[str, Rule("a plain path", re.compile(r"[\w./-]+", re.ASCII).fullmatch)]


@dataclass(frozen=True)
class HostKey:
    name: Name
    public: Z85
    controller: Z85


@dataclass(frozen=True, kw_only=True)
class Facts:
    # The ending of its compiled modules, which names the processor and the Python.
    suffix: PlainPath
    libc: str
    include: str
    has_systemd: bool
    # Of the needs that it was asked about.
    missing: tuple[str, ...]
    # The text of those of our files that exist.
    files: dict[str, str]
    # The SHA-256 of each file of the installed code.
    code: dict[str, str]
    key: HostKey | None
    governor_files: tuple[PlainPath, ...]
    is_running: bool
    starts_at_boot: bool


@dataclass(frozen=True)
class Step:
    """A call of one of `remote.Actions`."""

    # For the user. Empty if it is a detail of the step before.
    what: str
    action: str
    arguments: dict[str, object] = field(repr=False)


def run(what: str, *words: str) -> Step:
    return Step(what, "run", {"words": words})


def remove(what: str, *paths: str, empty_up_to: str | None = None) -> Step:
    return Step(what, "remove", {"paths": paths, "empty_up_to": empty_up_to})
