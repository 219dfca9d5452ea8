"""Prometheus as a latency source: one query for the latency, and one for the request rate."""

import json
import math
import urllib.parse
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import Rule, as_text, between
from joulepace.controller.governor.traffic import Sample, SourceError, Traffic
from joulepace.controller.sources import http_get
from joulepace.controller.sources.log_listener import MAX_TIME_MS

Query = Annotated[str, Rule("a PromQL query", str.strip)]
MAX_RATE_RPS = 1e9


@dataclass(frozen=True)
class PrometheusSettings:
    url: http_get.Url
    latency_s: Query
    requests_per_s: Query
    # How far back the queries look, plus one scrape interval.
    lag_s: Annotated[float, between(0, 3600)]


class PrometheusSource:
    def __init__(
        self, settings: PrometheusSettings, timeout_s: float, clock: Callable[[], float]
    ) -> None:
        self.warning: str | None = None
        self._settings = settings
        self._timeout_s = timeout_s
        self._clock = clock
        self._polled_s: float | None = None
        # The part of a request that rounding has left over, so that slow rates add up.
        self._owed = 0.0

    def poll(self) -> Sample:
        settings = self._settings
        rate_rps = self._ask("requests_per_s", settings.requests_per_s)
        if not 0 <= rate_rps <= MAX_RATE_RPS:
            raise SourceError(f"the query requests_per_s gives {rate_rps}, which is no rate")
        # Without requests, a latency is 0 / 0.
        latency_s = self._ask("latency_s", settings.latency_s) if rate_rps else 0.0
        if not latency_s >= 0:
            raise SourceError(f"the query latency_s gives {latency_s} although there are requests")
        now_s = self._clock()
        before_s, self._polled_s = self._polled_s, now_s
        self._owed += rate_rps * (0.0 if before_s is None else now_s - before_s)
        requests = math.floor(self._owed)
        self._owed -= requests
        traffic = Traffic(+Counter({round(min(1000 * latency_s, MAX_TIME_MS)): requests}))
        return Sample(0, 0, requests, traffic, broken=before_s is None, lag_s=settings.lag_s)

    def _ask(self, key: str, query: str) -> float:
        parameters = urllib.parse.urlencode({"query": query})
        url = f"{self._settings.url.rstrip('/')}/api/v1/query?{parameters}"
        status, text = http_get.get(url, self._timeout_s / 2)
        try:
            answer = json.loads(text)
            if answer["status"] != "success":
                reason = as_text(answer["error"])[:300]
                raise SourceError(f"Prometheus refuses the query {key}: {reason}")
            result = answer["data"]["result"]
            if answer["data"]["resultType"] == "scalar":
                return float(result[1])
            if len(result) != 1:
                # A mistyped label is no error to Prometheus: it matches nothing.
                remedy = (
                    "wrap it in sum()" if result else "check its names, and that its target is up"
                )
                raise SourceError(f"the query {key} gives {len(result)} series, not one; {remedy}")
            return float(result[0]["value"][1])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise SourceError(
                f"{self._settings.url} answered {status} {text[:40]!r} to the query {key}; "
                "it must be Prometheus, and the query must give one number"
            ) from None
