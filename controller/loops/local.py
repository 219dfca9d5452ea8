"""Worker processes on this machine, and the ZeroMQ link to them."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from joulepace.wire.codec import Message, encode
from joulepace.wire.errors import WorkerError
from joulepace.wire.keys import new_identity
from joulepace.wire.loop_messages import End, Invitation, Request, Result
from joulepace.wire.sockets import Guard, Listener

# After this long without a message, look for workers that have died.
CHECK_S = 0.05
# Importing NumPy from a cold SD card is slow.
START_S = 120.0
EXIT_S = 2.0
# Each worker has one core, so numeric libraries must not start a thread for every core.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)


@dataclass(frozen=True)
class Finished:
    worker: int
    result: Result
    payload: Sequence[bytearray]


@dataclass(frozen=True)
class Died:
    worker: int
    how: str


@dataclass
class _Worker:
    ticket: int
    process: "subprocess.Popen[bytes]"
    # The kernel kills the worker when this closes, as it does if we are killed.
    lifeline_fd: int
    started_s: float
    # None until its first request.
    route: bytes | None = None

    def end(self, patience_s: float = 0.0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience_s)
        self.process.kill()
        self.process.wait()
        os.close(self.lifeline_fd)


class LocalWorkers:
    """A fixed number of workers, by index. One that dies is replaced under the same index."""

    def __init__(self, count: int) -> None:
        self.count = count
        # Workers whose request stands.
        self.idle: set[int] = set()
        self._owner_pid = os.getpid()
        # Both sides run what the other sends, so both hold keys, which exist in memory only.
        self._identity = new_identity("dispatcher", "controller")
        self._worker_identity = new_identity("worker", "client", self._identity)
        self._listen()
        self._broken_off = False
        self._tickets = itertools.count()
        self._workers: dict[int, _Worker] = {}
        self._by_route: dict[bytes, int] = {}

    @contextlib.contextmanager
    def engaged(self) -> Iterator[None]:
        """Brackets a loop. It starts with every worker idle. If it fails, all are replaced."""
        if self._broken_off:
            # Ctrl-C can land between the frames of a message, so the old link cannot be trusted.
            self._dismiss_all()
            self._listener.close()
            self._listen()
        self._broken_off = True
        try:
            self.wait_until_ready()
            yield
        except BaseException:
            self._dismiss_all()
            raise
        self._broken_off = False

    def wait_until_ready(self) -> None:
        """Start the workers that are missing, and wait until all have asked for work."""
        for index in range(self.count):
            if index not in self._workers or self._workers[index].process.poll() is not None:
                self._replace(index)
        while len(self.idle) < self.count:
            for _ in self.events():
                pass

    def send(self, index: int, message: Message, payload: Sequence[Any] = ()) -> None:
        worker = self._workers[index]
        if not (worker.route and self._listener.send(worker.route, message, payload)):
            # It shows up as a death, so that there is one way to lose a worker.
            worker.process.kill()

    def events(self) -> Iterator[Finished | Died]:
        """Wait a moment, and yield what has happened."""
        heard = False
        for envelope in self._listener.receive(CHECK_S):
            heard = True
            message = envelope.message
            if isinstance(message, Request):
                self._welcome(message.ticket, envelope.route)
            elif isinstance(message, Result) and envelope.route in self._by_route:
                index = self._by_route[envelope.route]
                self.idle.add(index)
                yield Finished(index, message, envelope.payload)
        if not heard:
            yield from self._deaths()

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return  # A forked copy must leave its parent's workers and sockets alone.
        if self._broken_off:
            self._dismiss_all()
        for index in self._workers:
            self.send(index, End(final=True))
        self._dismiss_all(EXIT_S)
        self._listener.close()

    def _listen(self) -> None:
        # An abstract socket leaves no file behind.
        self._endpoint = f"ipc://@joulepace-{os.urandom(8).hex()}"
        known = {self._worker_identity.public: self._worker_identity.peer}
        guard = Guard(self._identity, known.get)
        self._listener = Listener(self._endpoint, (Result, Request), guard)

    def _dismiss_all(self, patience_s: float = 0.0) -> None:
        for index in list(self._workers):
            self._dismiss(index, patience_s)

    def _welcome(self, ticket: int, route: bytes) -> None:
        for index, worker in self._workers.items():
            if worker.ticket == ticket:
                worker.route = route
                self._by_route[route] = index
                self.idle.add(index)

    def _deaths(self) -> Iterator[Died]:
        for index, worker in list(self._workers.items()):
            status = worker.process.poll()
            if worker.route is None and (
                status is not None or time.monotonic() - worker.started_s > START_S
            ):
                how = f"after {START_S:g} s" if status is None else _how_it_died(status)
                raise WorkerError(
                    f"a worker failed to start, {how}; check that {sys.executable} can import "
                    "joulepace, and that there is memory for this many workers"
                )
            if status is not None:
                self._replace(index)
                yield Died(index, _how_it_died(status))

    def _dismiss(self, index: int, patience_s: float = 0.0) -> None:
        self.idle.discard(index)
        if worker := self._workers.pop(index, None):
            self._by_route.pop(worker.route or b"", None)
            worker.end(patience_s)

    def _replace(self, index: int) -> None:
        self._dismiss(index)
        invitation = Invitation(self._endpoint, self._worker_identity, next(self._tickets))
        their_end_fd, lifeline_fd = os.pipe()
        try:
            # A fresh interpreter, since a forked copy of ZeroMQ's threads would crash.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "joulepace.agent.worker", str(their_end_fd)],
                stdin=subprocess.PIPE,
                pass_fds=[their_end_fd],
                env={
                    **dict.fromkeys(THREAD_VARIABLES, "1"),
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(str(each or ".") for each in sys.path),
                },
                # Ctrl-C reaches the caller alone, which then ends the workers.
                start_new_session=True,
            )
        except OSError as error:
            os.close(lifeline_fd)
            raise WorkerError(f"cannot start a worker: {error}; try fewer workers") from None
        finally:
            os.close(their_end_fd)
        self._workers[index] = _Worker(invitation.ticket, process, lifeline_fd, time.monotonic())
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(encode(invitation))


def _how_it_died(status: int) -> str:
    if status < 0:
        return f"by signal {-status} ({signal.strsignal(-status)})"
    return f"with exit status {status}"
