"""Reads and sets the state of a backend's servers, for parking."""

import csv
from collections.abc import Sequence
from typing import Literal

from joulepace.common.schema import Name, check
from joulepace.controller.governor.parking import ServerState
from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.sources.haproxy import stats_socket

# Bits and values of `show servers state`, from HAProxy's management guide.
_DRAIN_BITS = 0x08 | 0x10
# Bit 0x40 only records that the server's host name was set through the socket.
_MAINT_BITS = 0x01 | 0x02 | 0x20
_RUNNING = 2
_CHECK_CONFIGURED = 0x02

# Only these are kept of the tables, which have over a hundred columns.
_COLUMNS = {
    *("be_id", "srv_name", "srv_admin_state", "srv_op_state", "srv_check_state"),
    *("srv_uweight", "srv_iweight", "svname", "scur", "qcur", "stot"),
}

_SETTINGS_BY_VERB = {
    "drain": ["state drain"],
    "maint": ["state maint"],
    "ready": ["state ready"],
    # Out of maintenance a server counts as up, so it is marked down before it may get requests.
    "ready-when-up": ["state drain", "health down", "state ready"],
}


class Servers:
    """This object controls a backend's servers. It checks names, so none can hide a command."""

    def __init__(self, socket: str, backend: str, timeout_s: float) -> None:
        self._socket = socket
        self._backend = check("backend", Name, backend)
        self._timeout_s = timeout_s

    def read(self) -> dict[str, ServerState]:
        """Return each server's state by its name. Raises `SourceError`."""
        # The states come first: a server that was drained then has no more requests than are read.
        states = self._table(f"show servers state {self._backend}", " ")
        if not states:
            return {}
        try:
            # By its name, HAProxy would take a frontend of the same name for the backend.
            counts = self._table(f"show stat {_count(states[0], 'be_id')} 4 -1", ",")
            by_server = {row["svname"]: row for row in counts}
            return {row["srv_name"]: _state(row, by_server[row["srv_name"]]) for row in states}
        except (KeyError, TypeError, ValueError) as error:
            raise SourceError(f"HAProxy's list of servers cannot be read ({error!r:.80})") from None

    def set(self, server: str, verb: str) -> None:
        """Apply one of the parker's commands to a server. Raises `SourceError`."""
        self._set(
            server, _SETTINGS_BY_VERB[verb], "parking needs `level admin` on its stats socket"
        )

    def set_weight(self, server: str, weight: int) -> None:
        """Set a server's weight. Raises `SourceError`."""
        advice = (
            "weights need `level admin` on its stats socket and a dynamic `balance`, such as "
            "leastconn or roundrobin; or set `weights = false` in [service.parking]"
        )
        self._set(server, [f"weight {weight:d}"], advice)

    def _set(self, server: str, settings: Sequence[str], advice: str) -> None:
        check("server", Name, server)
        command = ";".join(f"set server {self._backend}/{server} {each}" for each in settings)
        if answer := self._ask(command).strip():
            raise SourceError(f"HAProxy answered {answer[:80]!r} to `{command}`; {advice}")

    def _ask(self, command: str) -> str:
        try:
            return stats_socket.ask(self._socket, command, self._timeout_s)
        except SourceError as error:
            raise SourceError(f"HAProxy at {self._socket} {error}") from None

    def _table(self, command: str, separator: str) -> list[dict[str, str]]:
        answer = self._ask(command)
        _, found, table = answer.partition("# ")
        if not found:
            raise SourceError(f"HAProxy answered {answer.strip()[:80]!r} to `{command}`")
        try:
            heading, *rows = filter(None, csv.reader(table.splitlines(), delimiter=separator))
        except (csv.Error, ValueError) as error:
            raise SourceError(f"HAProxy's answer to `{command}` cannot be read: {error}") from None
        places = [(name, index) for index, name in enumerate(heading) if name in _COLUMNS]
        return [{name: row[index] for name, index in places if index < len(row)} for row in rows]


def _count(row: dict[str, str], column: str) -> int:
    """Read a count, and refuse a negative one, which could make a busy server seem drained."""
    count = int(row[column])
    if count < 0:
        raise ValueError(f"{column} is {count}")
    return count


def _state(row: dict[str, str], counts: dict[str, str]) -> ServerState:
    bits = int(row["srv_admin_state"])
    admin: Literal["ready", "drain", "maint"] = "ready"
    if bits & _MAINT_BITS:
        admin = "maint"
    elif bits & _DRAIN_BITS:
        admin = "drain"
    return ServerState(
        admin,
        # With a weight of zero, it serves as little as if it were down.
        int(row["srv_op_state"]) == _RUNNING and int(row["srv_uweight"]) > 0,
        _count(counts, "scur") + _count(counts, "qcur"),
        bool(int(row["srv_check_state"]) & _CHECK_CONFIGURED),
        _count(counts, "stot"),
        _count(row, "srv_uweight"),
        _count(row, "srv_iweight"),
    )
