"""Finds an agent's state folder, and has the locks that keep two agents off one board."""

import contextlib
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.common.files import state_home
from joulepace.common.process import exclusive_lock
from joulepace.hal.cpufreq import CPU_FOLDER

# The watchdog of an agent that was killed holds its locks for a moment, to restore the board.
HANDOVER_S = 1.0


def is_real(root: Path) -> bool:
    """Return whether `root` is this machine's own `/`, and not a folder that stands for it."""
    return root.resolve() == Path("/")


def default_state_dir(root: Path, mock_name: str | None = None) -> Path:
    """Return the state folder of the hardware under `root`, or of the mock with that name.

    It depends on the hardware alone, so that a restart under a new name finds the saved settings.
    """
    base = Path("/var/lib/joulepace") if os.geteuid() == 0 else state_home()
    if mock_name:
        return base / f"mock-{mock_name}"
    return base / ("agent" if is_real(root) else f"root-{digest(root.resolve())}")


def cpufreq_lock(root: Path) -> contextlib.AbstractContextManager[None]:
    """Lock the machine's frequency settings.

    Without the lock, a second agent would save the first one's frequency as the board's own.
    """
    cpus = root / CPU_FOLDER
    return _lock_after_handover(cpus, f"another agent is steering {cpus}; stop it")


def state_dir_lock(state_dir: Path) -> contextlib.AbstractContextManager[None]:
    """Lock a state folder, so that only one agent uses it."""
    taken = f"another agent is using {state_dir}; stop it, or give each board its own --state-dir"
    return _lock_after_handover(state_dir / "lock", taken)


@contextlib.contextmanager
def _lock_after_handover(path: Path, busy_message: str) -> Iterator[None]:
    """Lock `path`, and wait for up to `HANDOVER_S` if another process holds it."""
    deadline_s = time.monotonic() + HANDOVER_S
    with contextlib.ExitStack() as stack:
        while True:
            is_last_try = time.monotonic() > deadline_s
            try:
                stack.enter_context(exclusive_lock(path, busy_message))
                break
            except JoulepaceError:
                if is_last_try:
                    raise
            time.sleep(HANDOVER_S / 50)
        yield


def digest(value: object) -> str:
    """Return a short name for `value`, which is not cryptographic.

    It avoids `hashlib`, whose OpenSSL would add an eighth to an agent's memory.
    """
    return f"{zlib.crc32(repr(value).encode()):08x}"
