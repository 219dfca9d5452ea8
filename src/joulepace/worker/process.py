"""Starts, watches and ends one worker process, for a pool or for an agent."""

import contextlib
import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from joulepace.common.process import describe_exit

# Each worker has one core, so numeric libraries must not start a thread for every core.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)

_LIFELINE_FDS: set[int] = set()


def _let_go() -> None:
    """Or a forked child would keep the workers alive after we are killed."""
    while _LIFELINE_FDS:
        os.close(_LIFELINE_FDS.pop())


os.register_at_fork(after_in_child=_let_go)


class WorkerProcess:
    def __init__(
        self,
        channel_fd: int | None = None,
        spins: bool = False,
        config: bytes = b"",
        user: pwd.struct_passwd | None = None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        """Raises `OSError` if it cannot be started."""
        env = {
            **dict.fromkeys(THREAD_VARIABLES, "1"),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(each or ".") for each in sys.path),
        }
        options: dict[str, Any] = {}
        if user:
            options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}
            env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        # The kernel kills the worker when this closes, as it does if we are killed.
        their_end_fd, self._lifeline_fd = os.pipe()
        fds = [their_end_fd] if channel_fd is None else [their_end_fd, channel_fd]
        words = map(str, fds if channel_fd is None else [*fds, int(spins)])
        try:
            # A fresh interpreter, since a forked copy of a program with threads may crash.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "joulepace.worker", *words],
                stdin=subprocess.PIPE,
                pass_fds=[*fds, *shared_fds],
                env=env,
                # Ctrl-C reaches the caller alone, which then ends the workers.
                start_new_session=True,
                **options,
            )
        except BaseException:
            os.close(self._lifeline_fd)
            raise
        finally:
            os.close(their_end_fd)
        _LIFELINE_FDS.add(self._lifeline_fd)
        self.pid = self._process.pid
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(config)

    def exit_reason(self, patience_s: float = 0.0) -> str | None:
        """None while it lives."""
        try:
            return describe_exit(self._process.wait(patience_s))
        except subprocess.TimeoutExpired:
            return None

    def is_stopped(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return bool(os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False

    def kill(self, patience_s: float = 0.0) -> None:
        """With the programs that its body has started."""
        if self.exit_reason(patience_s) is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            # Not for ever: a process that waits on a dead network disk cannot be killed.
            self.exit_reason(patience_s=2.0)
        _LIFELINE_FDS.discard(self._lifeline_fd)
        os.close(self._lifeline_fd)
