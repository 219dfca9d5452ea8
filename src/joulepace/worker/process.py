"""Starts, watches and kills one worker process, for a pool or for an agent."""

import contextlib
import os
import pwd
import re
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from joulepace.common.process import describe_exit
from joulepace.worker.blas_threads import THREAD_VARIABLES

# The wait after SIGKILL is bounded, because a process that waits on a dead network disk lives on.
KILL_WAIT_S = 2.0
# The wait for a process to end looks at intervals that double, within these bounds.
MIN_PAUSE_S = 0.001
MAX_PAUSE_S = 0.05

# By these a process joins an MPI job. A worker that had them would try to take its parent's rank.
_MPI_VARIABLE = re.compile("(PMIX?|HYDRA|ORTE|PRTE)_|OMPI_(?!ALLOW_RUN_AS_ROOT)")

_LIFELINE_FDS: set[int] = set()


def _close_lifelines() -> None:
    """Close the lifeline pipes in a forked child, so that workers still die with the parent."""
    while _LIFELINE_FDS:
        os.close(_LIFELINE_FDS.pop())


os.register_at_fork(after_in_child=_close_lifelines)


def inheritable_environ() -> dict[str, str]:
    """Return the environment variables that a worker may have too."""
    return {name: value for name, value in os.environ.items() if not _MPI_VARIABLE.match(name)}


class WorkerProcess:
    """A worker as its parent sees it.

    The parent holds one end of a pipe, the lifeline. The kernel kills the worker when that end
    closes, so no worker outlives its parent, even one that was killed.

    An interrupt during the start loses the process, so a parent that can get one must start it
    in an `uninterrupted` function. Every process needs a `kill`, even after its end, to be reaped.
    """

    def __init__(
        self,
        channel_fd: int | None = None,
        spins: bool = False,
        config: bytes = b"",
        user: pwd.struct_passwd | None = None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        """Start a process with `channel_fd` as its socket. An agent gives an encoded `config`.

        Raises `OSError` if the process cannot be started.
        """
        # An agent without workers is spared the memory of this module.
        import subprocess

        env = {
            **dict.fromkeys(THREAD_VARIABLES, "1"),
            **inheritable_environ(),
            "PYTHONPATH": os.pathsep.join(str(path or ".") for path in sys.path),
        }
        options: dict[str, Any] = {}
        if user:
            options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": "/"}
            env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        flags = ["-P", *["-O"] * sys.flags.optimize]
        child_end_fd, self._lifeline_fd = os.pipe()
        passed_fds = [child_end_fd, *shared_fds]
        arguments = [child_end_fd]
        if channel_fd is not None:
            passed_fds.append(channel_fd)
            arguments += [channel_fd, int(spins)]
        try:
            # It is a fresh interpreter, since a forked copy of a program with threads may crash.
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-m", "joulepace.worker", *map(str, arguments)],
                stdin=subprocess.PIPE,
                pass_fds=passed_fds,
                env=env,
                # Ctrl-C reaches the caller alone, which then ends the workers.
                start_new_session=True,
                **options,
            )
        except BaseException:
            os.close(self._lifeline_fd)
            raise
        finally:
            os.close(child_end_fd)
        _LIFELINE_FDS.add(self._lifeline_fd)
        self.pid = self._process.pid
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(config)

    def exit_reason(self, timeout_s: float = 0.0) -> str | None:
        """Say how the process has ended, or return None if it still runs after `timeout_s`."""
        deadline_s, pause_s = time.monotonic() + timeout_s, MIN_PAUSE_S
        while (status := self._exit_status()) is None:
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                return None
            time.sleep(min(pause_s, left_s))
            pause_s = min(2 * pause_s, MAX_PAUSE_S)
        return describe_exit(status)

    def is_stopped(self) -> bool:
        """Tell whether a signal such as SIGSTOP has suspended the process."""
        with contextlib.suppress(ChildProcessError):
            return bool(os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        return False

    def kill(self, wait_s: float = KILL_WAIT_S) -> None:
        """Kill the worker, with any programs that its body has started. It may be repeated."""
        if self.exit_reason() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.exit_reason(wait_s)
        self._process.poll()
        descriptor, self._lifeline_fd = self._lifeline_fd, -1
        if descriptor in _LIFELINE_FDS:
            _LIFELINE_FDS.remove(descriptor)
            os.close(descriptor)

    def _exit_status(self) -> int | None:
        # This changes nothing, whereas an interrupt in `Popen.poll` can leave its lock held.
        if self._process.returncode is not None:
            return self._process.returncode
        try:
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            # The program reaps its children itself, or ignores SIGCHLD.
            return self._process.poll()
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
