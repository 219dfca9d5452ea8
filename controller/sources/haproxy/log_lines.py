"""Reads HAProxy's stock `option httplog` lines, with or without a syslog header."""

import re

from joulepace.controller.governor.traffic import Request

# ... [date] frontend backend/server TR/Tw/Tc/Tr/Ta status bytes cookie cookie termination ...
# The first match is HAProxy's own: all that a client can influence comes later in the line.
_LINE = re.compile(
    rb"\] \S{1,255} ([^\s/]{1,255})/\S{1,255} (?:-?\d{1,10}/){4}\+?(\d{1,10}) (-1|\d{1,3}) "
    rb"\+?\d{1,20} \S{1,255} \S{1,255} (\S)(\S)\S\S "
)
_MAX_LINE_BYTES = 2048
_SWITCHING_PROTOCOLS = 101


def parse_line(line: bytes) -> Request | None:
    """Return a line's request, with the backend as its key and %Ta as its time, or else None."""
    match = _LINE.search(line, 0, _MAX_LINE_BYTES)
    if not match:
        return None
    backend, time_ms, status_text, ended_by, phase = match.groups()
    status = int(status_text)
    name = backend.decode(errors="replace")
    if status == _SWITCHING_PROTOCOLS:
        # A WebSocket's %Ta is its whole life, which is no latency.
        return Request(name, None, False)
    # A client that leaves before the answer may just have moved on, and HAProxy may log it as 503.
    # The time that it waited tells whether we were slow.
    client_left = ended_by == b"C" and phase in b"QCH"
    failed = (status >= 500 and not client_left) or ended_by in b"Ss"
    return Request(name, int(time_ms), failed)
