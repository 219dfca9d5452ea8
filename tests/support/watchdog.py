"""Finds an agent's watchdog process."""

import contextlib
from pathlib import Path


def watchdog_of(agent):
    """It is a fork, and not a child."""
    command = Path(f"/proc/{agent.pid}/cmdline").read_bytes()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "cmdline").read_bytes() == command and int(folder.name) != agent.pid:
                return int(folder.name)
    raise AssertionError("it has no watchdog")
