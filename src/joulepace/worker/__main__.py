"""The worker process: `python -m joulepace.worker LIFELINE_FD [CHANNEL_FD SPINS]`.

A process that an agent starts, which may also be a relay, reads what to do from standard input.
For a pool's own worker, that is empty.
"""

import fcntl
import os
import select
import signal
import sys

from joulepace.worker.local import serve_channel

# Once it has freed a block this large, glibc keeps up to twice as much for reuse. Until then it
# hands the arrays of each call back to the kernel, and the next call pays for fresh pages.
REUSED_BYTES = 8 << 20


def _die_with_parent(lifeline_fd: int) -> None:
    """Have the kernel kill our process group when the pipe closes. A thread would need the GIL."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline_fd)
    if closed.poll(0):
        sys.exit(1)


def main() -> None:
    """Run a worker as the command line says."""
    lifeline_fd, *channel_arguments = map(int, sys.argv[1:])
    _die_with_parent(lifeline_fd)
    bytes(REUSED_BYTES)
    channel_fd, spins = channel_arguments or (-1, 0)
    if config := sys.stdin.buffer.read():
        # It is imported here, so that a local worker loads nothing about agents.
        from joulepace.worker.lent import serve_for_agent

        serve_for_agent(config, channel_fd)
    else:
        serve_channel(channel_fd, bool(spins), is_local=True)


if __name__ == "__main__":
    main()
