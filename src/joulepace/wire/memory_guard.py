"""Cuts the connections whose unfinished messages fill a listener's memory."""

import contextlib
import os
import re
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

# The size of the process is read this often. A gigabit link delivers 3 MB in that time.
CHECK_S = 0.025
# The connections are searched each time that the process has grown by this much.
GROWTH_BYTES = 32 << 20
# Each connection adds this to it, since a search takes longer the more there are.
GROWTH_BYTES_PER_CONNECTION = 16 << 10

# These are `tcpi_state` and `tcpi_bytes_received` of `struct tcp_info`, in linux/tcp.h.
_TCP_INFO = struct.Struct("=B127xQ")
_ESTABLISHED = 1
# CURVE adds a name, a nonce, flags and a MAC to each frame (https://rfc.zeromq.org/spec/26/).
_CURVE_BYTES = 33


class MemoryGuard:
    """Bounds what ZeroMQ buffers for one connection of a TCP listener.

    ZeroMQ limits a frame's size and the number of whole messages, but keeps any number of frames
    until their message is complete. The kernel knows how many bytes a connection has received, and
    the listener tells us how many it has read, so the rest is in that buffer.

    Asking the kernel about each of 10,000 connections is too slow to do often. So a thread watches
    the size of the process, and asks only when that has grown. It must be a thread, since ZeroMQ
    goes on receiving while the listener's own is busy.
    """

    def __init__(self, max_unread_bytes: int, *, is_encrypted: bool) -> None:
        self._host, self._port = "", 0
        self._max_unread_bytes = max_unread_bytes
        self._added_bytes = _CURVE_BYTES if is_encrypted else 0
        # This has the bytes that were read from each descriptor, as they were on the wire.
        self._read_bytes: dict[int, int] = {}
        self._cut: deque[int] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="memory-guard", daemon=True)

    def start(self, endpoint: str) -> None:
        """Guard the connections to `endpoint`, which has the address and port that were bound."""
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        self._host, self._port = host.strip("[]"), int(port)
        self._thread.start()

    def on_frame(self, descriptor: int, size: int) -> None:
        """Note that the listener has read a frame of `size` bytes from a connection."""
        size += self._added_bytes
        # A frame starts with its flags, and its length in one byte or in eight.
        size += 2 if size < 256 else 9
        self._read_bytes[descriptor] = self._read_bytes.get(descriptor, 0) + size

    def on_ended(self, descriptor: int) -> None:
        """Forget a connection, since a later one may get its descriptor."""
        self._read_bytes.pop(descriptor, None)

    def take_cut(self) -> Iterator[int]:
        """Yield the descriptor of each connection that was cut since the last call."""
        while self._cut:
            yield self._cut.popleft()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        page_bytes = os.sysconf("SC_PAGE_SIZE")
        with Path("/proc/self/statm").open("rb", buffering=0) as sizes:

            def resident_bytes() -> int:
                return int(os.pread(sizes.fileno(), 128, 0).split()[1]) * page_bytes

            least_bytes = resident_bytes()
            while not self._stopping.wait(CHECK_S):
                size = resident_bytes()
                least_bytes = min(least_bytes, size)
                allowed_bytes = GROWTH_BYTES + GROWTH_BYTES_PER_CONNECTION * len(self._read_bytes)
                if size - least_bytes >= allowed_bytes:
                    least_bytes = size
                    self._search()

    def _search(self) -> None:
        for descriptor in range(_descriptor_count()):
            # Most errors mean that the number is not that of a socket, or no longer.
            with contextlib.suppress(OSError):
                if self._is_overfull(descriptor, descriptor):
                    self._cut_off(descriptor)

    def _cut_off(self, descriptor: int) -> None:
        # ZeroMQ may close a descriptor at any time, so what is checked and cut is a copy.
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            if self._is_overfull(copy.fileno(), descriptor):
                self._cut.append(descriptor)
                # ZeroMQ then finds the connection ended, and frees its unfinished message.
                copy.shutdown(socket.SHUT_RDWR)

    def _is_overfull(self, descriptor: int, known_as: int) -> bool:
        # None of these calls lets go of the GIL, for which a busy listener would make each wait.
        connection = socket.socket(fileno=descriptor)
        try:
            if not self._is_ours(connection):
                return False
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        finally:
            connection.detach()
        state, received_bytes = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        unread_bytes: int = received_bytes - self._read_bytes.get(known_as, 0)
        return state == _ESTABLISHED and unread_bytes > self._max_unread_bytes

    def _is_ours(self, connection: socket.socket) -> bool:
        if connection.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        host, port = connection.getsockname()[:2]
        return port == self._port and self._host in (host, "0.0.0.0", "::")


def _descriptor_count() -> int:
    """Return a number above every open descriptor of this process."""
    try:
        found = re.search(rb"FDSize:\s*(\d+)", Path("/proc/self/status").read_bytes())
    except OSError:
        found = None
    return int(found[1]) if found else os.sysconf("SC_OPEN_MAX")
