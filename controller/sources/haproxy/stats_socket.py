"""Sends one command over HAProxy's stats socket."""

import socket
import struct
import time

from joulepace.common.address import host_port
from joulepace.controller.governor.traffic import SourceError

MAX_ANSWER_BYTES = 32 << 20


def ask(address: str, command: str, timeout_s: float) -> str:
    """Return HAProxy's answer, or raise `SourceError`. `address` is a path or `tcp://HOST:PORT`."""
    assert command.isprintable(), "a line break would start a second command"
    deadline_s = time.monotonic() + timeout_s
    answer = bytearray()
    try:
        with _connect(address, timeout_s) as link:
            link.sendall(f"{command}\n".encode())
            while part := link.recv(1 << 16):
                answer += part
                if len(answer) > MAX_ANSWER_BYTES:
                    raise SourceError(f"sends more than the limit of {MAX_ANSWER_BYTES >> 20} MiB")
                link.settimeout(max(deadline_s - time.monotonic(), 1e-3))
                if time.monotonic() > deadline_s:
                    raise TimeoutError
    except TimeoutError:
        raise SourceError(f"did not answer within {timeout_s:g} s") from None
    except PermissionError:
        raise SourceError(
            "may not be opened by this user; set `mode` and `group` on its `stats socket` line"
        ) from None
    except OSError as error:
        raise SourceError(
            f"cannot be reached ({error.strerror or error}); "
            "check that it runs, and has a `stats socket` line with this address"
        ) from None
    return answer.decode(errors="replace")


def _connect(address: str, timeout_s: float) -> socket.socket:
    if remote := host_port(address, "tcp"):
        link = socket.create_connection((remote.host, remote.port), timeout_s)
        # Closing discards unsent data. Otherwise, after a partition, the kernel would still deliver
        # a drain that has been given up on.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return link
    link = socket.socket(socket.AF_UNIX)
    try:
        link.settimeout(timeout_s)
        link.connect(address)
    except OSError:
        link.close()
        raise
    return link
