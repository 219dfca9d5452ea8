"""A loop worker: a process that asks a dispatcher for chunks and computes them."""

import contextlib
import fcntl
import itertools
import os
import select
import signal
import sys
import time
import traceback
from typing import Any

from joulepace.agent import rows, surroundings
from joulepace.wire.codec import decode
from joulepace.wire.loop_messages import End, Invitation, Request, Result, Work, pack, unpack
from joulepace.wire.sockets import Connection

IDLE_S = 3600.0


def serve(link: Connection, ticket: int) -> None:
    link.send(Request(ticket))
    body: Any = None
    args: list[Any] = []
    while True:
        envelope = link.receive(IDLE_S)
        message = envelope and envelope.message
        if isinstance(message, End):
            if message.final:
                return
            body, args = None, []
        elif envelope and isinstance(message, Work):
            try:
                if envelope.payload:
                    surroundings.adopt(envelope.payload[0])
                    body, given = unpack(envelope.payload[1:])
                    args = [rows.read_only(each) for each in given]
                answer = _compute(body, message, args)
            except BaseException as error:
                answer = _failure(error)
            # What the body printed must not be lost if this worker is killed later.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            link.send(*answer)


def _compute(body: rows.Body, work: Work, args: list[Any]) -> tuple[Result, list[Any]]:
    parts, times_s = [], []
    for start, stop in itertools.pairwise(work.bounds):
        started_s = time.perf_counter()
        parts.append(rows.compute(body, start, stop, args))
        times_s.append(time.perf_counter() - started_s)
    return Result(tuple(times_s)), pack(parts)


def _failure(error: BaseException) -> tuple[Result, list[Any]]:
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    try:
        return Result((), text), pack(error)
    except Exception:
        return Result((), text), []


def _die_with_parent(lifeline_fd: int) -> None:
    """Have the kernel kill us when the pipe closes. A watching thread would wait for the GIL."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline_fd)
    if closed.poll(0):
        sys.exit(1)


def main() -> None:
    invitation = decode(sys.stdin.buffer.read(), [Invitation])
    assert isinstance(invitation, Invitation)
    _die_with_parent(int(sys.argv[1]))
    link = Connection(invitation.endpoint, (Work, End), invitation.identity)
    with contextlib.closing(link):
        serve(link, invitation.ticket)


if __name__ == "__main__":
    main()
