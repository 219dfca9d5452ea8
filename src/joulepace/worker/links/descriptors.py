"""The socket beside a shared-memory link: it carries large payloads as files, and wake-up calls."""

import array
import contextlib
import mmap
import os
import socket
from typing import Any

import numpy as np

from joulepace.worker.protocol._packets import ALIGNMENT

# A mapping holds a descriptor open, so payloads below this size are read instead.
MIN_MAPPED_BYTES = 4 << 20


def try_to_send(connection: socket.socket, descriptor: int) -> bool:
    """Send a descriptor without blocking, and return whether it went."""
    try:
        socket.send_fds(connection, [b"d"], [descriptor])
    except (BlockingIOError, ConnectionError):
        # A peer that has gone shows at the next `receive`.
        return False
    return True


def wake(connection: socket.socket) -> None:
    """Wake a peer that sleeps on its socket."""
    # A full socket will wake it anyway.
    with contextlib.suppress(BlockingIOError, ConnectionError):
        connection.send(b"!", socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> list[int]:
    """Read one datagram, and return its descriptors. Raises `EOFError` if the peer has gone."""
    try:
        data, ancillary, flags, _ = connection.recvmsg(
            1, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
        )
    except (BlockingIOError, ConnectionResetError):
        # A reset is reported once, ahead of what the peer sent before it went.
        return []
    if not data:
        raise EOFError
    if flags & socket.MSG_CTRUNC:
        raise OSError("too many open files to take a large payload; raise `ulimit -n`")
    return [descriptor for _, _, packed in ancillary for descriptor in array.array("i", packed)]


def read_frames(descriptor: int, sizes: list[int], may_map: bool) -> list[Any]:
    """Return the frames that `Payload.descriptor` wrote to a file, and close the file."""
    try:
        size = os.fstat(descriptor).st_size
        if may_map and size >= MIN_MAPPED_BYTES:
            # The mapping is private, so all workers share its pages until one of them writes.
            content = memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY))
        else:
            # NumPy asks for huge pages, and does not clear them first.
            content = np.empty(size, np.uint8).data
            os.preadv(descriptor, [content], 0)
    finally:
        os.close(descriptor)
    frames = []
    offset = 0
    for frame_size in sizes:
        offset += -offset % ALIGNMENT
        frames.append(content[offset : offset + frame_size])
        offset += frame_size
    return frames
