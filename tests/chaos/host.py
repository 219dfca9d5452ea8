"""One machine of the rack: its network namespace, disk and wall clock, and its main process."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

DISK_BYTES = 24 << 20


class Process(NamedTuple):
    pid: int
    parent: int
    is_frozen: bool
    command: str


def send(pid, number):
    """The suite has a PID namespace of its own, so every id is of a process that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _look_at(pid):
    folder = Path(f"/proc/{pid}")
    with contextlib.suppress(OSError):
        state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
        if state != "Z":
            return Process(pid, int(parent), state == "T", (folder / "cmdline").read_text())
    return None


def mount_tmpfs(folder, size_bytes):
    folder.mkdir(exist_ok=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "chaos", folder], check=True
    )


class Host:
    def __init__(self, name, folder, logs, enter=(), faketime=None):
        """`enter` has the words that run a command in its network namespace."""
        self.name, self.folder, self.disk = name, folder, folder / "disk"
        self.log, self.output = logs / f"{name}.log", logs / f"{name}.out"
        self.command = []
        self.board = self.process = None
        self.starts = 0
        # Whether a fault has told its process to end.
        self.is_doomed = False
        # Whether all that could restore its board has been killed.
        self.is_abandoned = False
        self._enter = enter
        folder.mkdir()
        mount_tmpfs(self.disk, DISK_BYTES)
        self.set_clock("+0")
        self._env = {**os.environ, "XDG_STATE_HOME": str(self.disk), "OPENBLAS_NUM_THREADS": "1"}
        if faketime:
            shim = Path(__file__).with_name("under_faketime")
            self._env |= {
                "PYTHONPATH": f"{shim}{os.pathsep}{os.environ['PYTHONPATH']}",
                "LD_PRELOAD": str(faketime),
                "FAKETIME_TIMESTAMP_FILE": str(folder / "clock"),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",
                "NO_FAKE_STAT": "1",
            }

    def start(self, *flags):
        with self.log.open("a") as log, self.output.open("a") as output:
            self.process = subprocess.Popen(
                [str(word) for word in (*self._enter, *self.command, *flags)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                cwd=self.folder,
                env=self._env,
                start_new_session=True,
            )
        self.starts += 1
        self.is_doomed = False

    def end(self, number=signal.SIGKILL):
        self.is_doomed = True
        self.process.send_signal(number)

    @property
    def is_alive(self):
        return self.process.poll() is None

    @property
    def is_running(self):
        found = self.is_alive and _look_at(self.process.pid)
        return bool(found) and not found.is_frozen

    def catches(self, number):
        """A process that is still starting does not."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            return bool(int(status.partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1)
        return False

    def processes(self, module=""):
        """Those of this host whose command names `module`."""
        own = Path(f"/run/netns/{self._enter[-1]}").stat().st_ino
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/net").stat().st_ino == own:
                    found.append(_look_at(int(folder.name)))
        return sorted(each for each in found if each and module in each.command)

    def companions(self):
        found = self.processes("joulepace.agent.local")
        return [each for each in found if each.parent == self.process.pid]

    def set_clock(self, offset):
        (draft := self.folder / "next-clock").write_text(offset)
        draft.replace(self.folder / "clock")

    def fill_disk(self):
        with (self.disk / "ballast").open("ab", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))

    def free_disk(self):
        (self.disk / "ballast").unlink(missing_ok=True)
