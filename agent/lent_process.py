"""The processes that an agent runs for a program: its workers, and their relay."""

import contextlib
import dataclasses
import math
import os
import pwd
import signal
import socket
from collections.abc import Sequence

from joulepace.wire.codec import encode
from joulepace.worker.config import Recall, RelayConfig, RelayedConfig, WorkerConfig
from joulepace.worker.process import KILL_WAIT_S, WorkerProcess
from joulepace.worker.protocol.messages import Ready


class LentProcess:
    """A worker or a relay, with a socket on which it says that it has started."""

    def __init__(
        self,
        config: WorkerConfig | RelayedConfig | RelayConfig,
        user: pwd.struct_passwd | None,
        channel_fd: int | None = None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        """Start the process, or raise `OSError`."""
        self.is_worker = not isinstance(config, RelayConfig)
        # Whether it holds the connection to the program, whose heartbeats it must keep answering.
        self.has_link = not isinstance(config, RelayedConfig)
        self.started_idle = config.is_idle
        # It is killed at this time, once it has been asked to leave.
        self.deadline_s = math.inf
        self._has_started = self._is_paused = False
        self._socket, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # A process that is stuck must not hold up the agent.
        self._socket.setblocking(False)
        with its_end:
            config = dataclasses.replace(config, agent_fd=its_end.fileno())
            try:
                self._process = WorkerProcess(
                    channel_fd,
                    config=encode(config),
                    user=user,
                    shared_fds=[*shared_fds, its_end.fileno()],
                )
            except OSError:
                self._socket.close()
                raise
        self.pid = self._process.pid

    @property
    def is_leaving(self) -> bool:
        return self.deadline_s < math.inf

    def has_started(self) -> bool:
        """Return whether it has greeted its program, and so will also die with the agent."""
        if not self._has_started:
            with contextlib.suppress(OSError):
                self._has_started = bool(self._socket.recv(1))
        return self._has_started

    def exit_reason(self) -> str | None:
        return self._process.exit_reason()

    def has_failed(self) -> bool:
        """Return whether it has ended, or was stopped by someone else."""
        return bool(self.exit_reason()) or (not self._is_paused and self._process.is_stopped())

    def set_paused(self, is_paused: bool) -> None:
        """Stop or continue it, with the programs that its body has started."""
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def add_worker(self, greeting: Ready) -> socket.socket:
        """Announce a worker to a relay, and return that worker's end of a socket to the relay."""
        relays_end, workers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with relays_end:
            socket.send_fds(self._socket, [encode(greeting)], [relays_end.fileno()])
        return workers_end

    def recall(self, token: str) -> None:
        """Tell the process that holds a worker's link that the worker is to leave."""
        with contextlib.suppress(OSError):
            self._socket.send(encode(Recall(token)))

    def retire(self, deadline_s: float) -> None:
        """Note that it is to end by itself. A relay does so once it has no workers."""
        self.deadline_s = deadline_s
        if not self.is_worker:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def kill(self, waits: bool = True) -> None:
        """Kill it. Unless this `waits`, it must be repeated once the process has ended."""
        if self._is_paused:
            # If it has died already, nothing else would end its stopped children.
            self._is_paused = False
            self._signal(signal.SIGKILL)
        self._process.kill(KILL_WAIT_S if waits else 0.0)
        self._socket.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
