"""Finds an agent's watchdog process."""

import contextlib
from pathlib import Path


def watchdog_of(agent):
    """Return the watchdog's process id. It is no child, but has the agent's command line."""
    command = Path(f"/proc/{agent.pid}/cmdline").read_bytes()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "cmdline").read_bytes() == command and int(folder.name) != agent.pid:
                return int(folder.name)
    raise AssertionError("it has no watchdog")
