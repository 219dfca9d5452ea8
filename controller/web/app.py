"""What is served at each path, to whom, and how often it is made anew."""

import asyncio
import contextlib
import functools
import ipaddress
import json
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from importlib import resources
from pathlib import Path

from joulepace.common.address import HostPort, host_port
from joulepace.common.errors import JoulepaceError
from joulepace.controller.config import Config
from joulepace.controller.snapshot import Snapshot
from joulepace.controller.snapshot_requests import SnapshotRequests
from joulepace.controller.store.queries import SPANS_S, read_series
from joulepace.controller.web import assets, metrics
from joulepace.controller.web.server import Reply, plain, serve

log = logging.getLogger(__name__)

# An answer is reused for this long, or for so many times the CPU time that it took.
FRESH_S = 0.5
FRESH_COSTS = 20
MAX_FRESH_S = 30.0

_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_HOST = re.compile(r"(?:\[(.+)\]|([^:]+?)\.?)(?::[0-9]*)?")
_STALLED = plain(HTTPStatus.SERVICE_UNAVAILABLE, "the control loop has stalled")
_STRANGER = plain(
    HTTPStatus.FORBIDDEN,
    "not served under this host name; use the IP address, "
    "or add the name to `http_hosts` in the controller's configuration",
)


class _Shared:
    """An answer that all clients share, so that its cost does not grow with their number."""

    def __init__(self, make: Callable[[], Reply]) -> None:
        self._make = make
        self._making: asyncio.Task[Reply] | None = None
        self._stale_s = 0.0
        self._fault = ""

    async def get(self) -> Reply:
        if self._making is None or time.monotonic() >= self._stale_s:
            self._stale_s = math.inf
            self._making = asyncio.create_task(asyncio.to_thread(self._make_anew))
        # A client that is dropped must not cancel it for the others.
        return await asyncio.shield(self._making)

    def _make_anew(self) -> Reply:
        # Of the whole process, since the control loop does part of the work.
        started_cpu_s, fresh_s = time.process_time(), FRESH_S
        try:
            reply = self._make()
            cost_s = time.process_time() - started_cpu_s
            fresh_s = min(max(FRESH_S, FRESH_COSTS * cost_s), MAX_FRESH_S)
        except TimeoutError:
            reply = _STALLED
        except Exception as error:
            is_known = isinstance(error, JoulepaceError | OSError)
            fault = str(error) if is_known else f"{error!r}; please report this bug"
            if fault != self._fault:
                log.warning("the status page: %s", fault)
            self._fault = fault
            reply = plain(HTTPStatus.INTERNAL_SERVER_ERROR, "it failed; see the controller's log")
        self._stale_s = time.monotonic() + fresh_s
        return reply


class _Site:
    def __init__(self, config: Config, address: HostPort, hatch: SnapshotRequests) -> None:
        self._config = config
        self._hatch = hatch
        # A control loop that has not turned for this long is halfway to losing its leases.
        self._stalled_s = config.timeouts.silence_s / 2
        names = ("localhost", address.host, *config.http_hosts)
        self._names = {name.lower().removesuffix(".") for name in names}
        self._has_refused = False
        self._assets = {
            f"/{each.name}": Reply(each.read_bytes(), _TYPES[suffix])
            for each in resources.files(assets).iterdir()
            if (suffix := each.name.rpartition(".")[2]) in _TYPES
        }
        self._assets["/"] = self._assets.pop("/index.html")
        self._made = {
            "/metrics": _Shared(self._metrics),
            "/page/now": _Shared(self._now),
            **{
                f"/page/history/{span_s}": _Shared(functools.partial(self._history, span_s))
                for span_s in SPANS_S
            },
        }

    async def answer(self, host: str | None, target: str) -> Reply:
        path = target.partition("?")[0]
        if host is not None and not self._is_ours(host):
            if not self._has_refused:
                log.warning("refused a request for %.100r; if it is yours, see `http_hosts`", host)
            self._has_refused = True
            return _STRANGER
        if path in self._assets:
            return self._assets[path]
        if path != "/healthz" and path not in self._made:
            return plain(HTTPStatus.NOT_FOUND, "not found; there are /, /metrics and /healthz")
        if self._hatch.unattended_s > self._stalled_s:
            return _STALLED
        return plain(HTTPStatus.OK, "ok") if path == "/healthz" else await self._made[path].get()

    def _is_ours(self, host: str) -> bool:
        """Against DNS rebinding: any web site can point its own name at our address."""
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(match[1] or match[2]))
        return match[2] in self._names

    def _snapshot(self) -> Snapshot:
        return self._hatch.ask().result(self._stalled_s)

    def _metrics(self) -> Reply:
        return Reply(metrics.render(self._snapshot()), metrics.CONTENT_TYPE)

    def _now(self) -> Reply:
        snapshot = self._snapshot()
        return _json(
            {"unix_s": snapshot.unix_s, "details": snapshot.details, **vars(snapshot.status)}
        )

    def _history(self, span_s: int) -> Reply:
        intervals_s = {each.name: each.interval_s for each in self._config.service}
        return _json(read_series(Path(self._config.state), intervals_s, span_s))


def _json(value: object) -> Reply:
    text = json.dumps(value, default=vars, separators=(",", ":"), allow_nan=False)
    return Reply(text.encode(), "application/json")


@contextlib.contextmanager
def serve_site(config: Config, hatch: SnapshotRequests) -> Iterator[None]:
    address = host_port(config.http or "", "http")
    assert address
    with serve(address, _Site(config, address, hatch).answer) as bound:
        log.info("the status page is at http://%s/", bound)
        if not bound.is_loopback:
            log.warning("the page has no password, so let only your own network reach %s", bound)
        yield
