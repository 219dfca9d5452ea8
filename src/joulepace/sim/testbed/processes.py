"""Starts child processes that never outlive their parent, however it ends."""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from joulepace.common.errors import JoulepaceError

_PR_SET_PDEATHSIG = 1
START_TIMEOUT_S = 60.0
EXIT_TIMEOUT_S = 5.0
MAX_CLAIMS = 64

# These descriptors hold the names of the latest ports.
_claims: list[int] = []


def find_program(name: str, packages: str) -> str:
    """Return a program's path, or raise an error that names the Debian `packages` to install."""
    # Debian puts servers in a folder that is not on an ordinary user's path.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
    program = shutil.which(name, path=path)
    if program is None:
        raise JoulepaceError(f"{name} is not installed; run `apt-get install {packages}`")
    return program


def free_port(kind: socket.SocketKind = socket.SOCK_STREAM) -> int:
    """Return a free loopback port below Linux's ephemeral range, so that it stays free.

    No other call returns it, in any process, until this process has drawn `MAX_CLAIMS` more.
    """
    for _ in range(100):
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket(socket.AF_INET, kind) as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            _claim(port)
            return port
    raise JoulepaceError("no port on 127.0.0.1 can be opened; see that the loopback device is up")


def _claim(port: int) -> None:
    """Take a name for the port, or raise OSError. The kernel frees it when this process ends."""
    with socket.socket(socket.AF_UNIX) as claim:
        claim.bind(f"\0joulepace-port-{port}")
        _claims.append(claim.detach())
    if len(_claims) > MAX_CLAIMS:
        os.close(_claims.pop(0))


class ChildProcesses:
    """These named child processes run in one folder, and write to `NAME.log` there.

    Start them from the main thread, since Linux kills each when the thread that started it ends.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[object], pass_fds: Sequence[int] = ()) -> int:
        """Start a command under `name`, and return its process id."""
        prctl = ctypes.CDLL(None).prctl
        parent_pid = os.getpid()

        def tie_to_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # The parent may have died before the signal was asked for.
            if os.getppid() != parent_pid:
                os._exit(1)

        with (self._folder / f"{name}.log").open("ab") as output:
            self._processes[name] = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                pass_fds=pass_fds,
                preexec_fn=tie_to_parent,
                # Ctrl-C reaches the parent alone, which ends them in order.
                start_new_session=True,
            )
        return self._processes[name].pid

    def check(self) -> None:
        """Raise an error, with the end of its log, if any child has ended."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                output = (self._folder / f"{name}.log").read_text(errors="replace")
                raise JoulepaceError(
                    f"{name} ended with status {process.returncode}:\n{output[-2000:].rstrip()}"
                )

    def wait_until(self, is_ready: Callable[[], object], what: str) -> None:
        """Poll until `is_ready`. Fail if a child ends, or after a timeout, naming `what`."""
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            self.check()
            if time.monotonic() > deadline_s:
                raise JoulepaceError(f"waited {START_TIMEOUT_S:g} s in vain for {what}")
            time.sleep(0.05)

    def stop(self, *names: str) -> None:
        """Ask these children to end, and kill those that have not done so in time."""
        processes = [self._processes.pop(name) for name in names]
        for process in processes:
            process.terminate()
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_TIMEOUT_S)
            process.kill()
            process.wait()

    def close(self) -> None:
        self.stop(*self._processes)
