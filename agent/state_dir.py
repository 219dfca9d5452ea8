"""Where an agent keeps its state, and the lock that gives a machine's clocks one master."""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.common.process import exclusive_lock
from joulepace.hal.cpufreq import CPU_FOLDER
from joulepace.wire.user_key import state_home

# The watchdog of an agent that was killed holds its locks for a moment, to restore the board.
HANDOVER_S = 1.0


def is_real(root: Path) -> bool:
    return root.resolve() == Path("/")


def default_state_dir(root: Path, mock_name: str | None = None) -> Path:
    """One folder for each piece of hardware, so that a restart under a new name finds its lease."""
    base = Path("/var/lib/joulepace") if os.geteuid() == 0 else state_home()
    if mock_name:
        return base / f"mock-{mock_name}"
    return base / ("agent" if is_real(root) else f"root-{digest(root.resolve())}")


def cpufreq_lock(root: Path) -> contextlib.AbstractContextManager[None]:
    """A second agent would save the first one's frequency as the original."""
    cpus = root / CPU_FOLDER
    return _taken_over(cpus, f"another agent is steering {cpus}; stop it")


def state_dir_lock(state_dir: Path) -> contextlib.AbstractContextManager[None]:
    taken = f"another agent is using {state_dir}; stop it, or give each board its own --state-dir"
    return _taken_over(state_dir / "lock", taken)


@contextlib.contextmanager
def _taken_over(path: Path, when_taken: str) -> Iterator[None]:
    deadline_s = time.monotonic() + HANDOVER_S
    with contextlib.ExitStack() as stack:
        while True:
            is_last_try = time.monotonic() > deadline_s
            try:
                stack.enter_context(exclusive_lock(path, when_taken))
                break
            except JoulepaceError:
                if is_last_try:
                    raise
            time.sleep(HANDOVER_S / 50)
        yield


def digest(value: object) -> str:
    """Not from `hashlib`, whose OpenSSL would add an eighth to an agent's memory."""
    return f"{zlib.crc32(repr(value).encode()):08x}"
