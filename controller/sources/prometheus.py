"""Samples Prometheus with one query for the latency, and one for the request rate."""

import json
import math
import time
import urllib.parse
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from joulepace.common.schema import FieldError, Rule, as_text, between
from joulepace.controller.governor.interval import LoadSignal
from joulepace.controller.governor.traffic import Sample, SourceError, Statistic, Traffic
from joulepace.controller.sources import http_get
from joulepace.controller.sources.base import Source, SourceContext, SourceSettings
from joulepace.controller.sources.log_listener import MAX_TIME_MS

Query = Annotated[str, Rule("a PromQL query", str.strip)]
MAX_RATE_RPS = 1e9


@dataclass(frozen=True)
class PrometheusSettings(SourceSettings):
    """These are the keys of `[service.prometheus]`."""

    default_load: ClassVar[LoadSignal] = "requests"

    url: http_get.Url
    latency_s: Query
    requests_per_s: Query
    # How far back the queries look, plus one scrape interval.
    lag_s: Annotated[float, between(0, 3600)]

    def open(self, context: SourceContext) -> Source:
        return PrometheusSource(self, context.timeout_s, time.monotonic)

    def describe(self) -> str:
        return f"Prometheus at {self.url}"

    def check(self, load: LoadSignal, statistic: Statistic) -> None:
        if load == "connections":
            raise FieldError('Prometheus gives a request rate, so it must be "requests"', "load")


class PrometheusSource(Source):
    """This source reports a service's traffic as requests that all took the queried latency."""

    def __init__(
        self, settings: PrometheusSettings, timeout_s: float, clock: Callable[[], float]
    ) -> None:
        super().__init__()
        self._settings = settings
        self._timeout_s = timeout_s
        self._clock = clock
        self._polled_s: float | None = None
        # The part of a request that rounding has left over, so that slow rates add up.
        self._remainder = 0.0

    def poll(self) -> Sample:
        settings = self._settings
        rate_rps = self._query("requests_per_s", settings.requests_per_s)
        if not 0 <= rate_rps <= MAX_RATE_RPS:
            raise SourceError(f"the query requests_per_s gives {rate_rps}, which is no rate")
        # Without requests, a latency is 0 / 0.
        latency_s = self._query("latency_s", settings.latency_s) if rate_rps else 0.0
        if not latency_s >= 0:
            raise SourceError(f"the query latency_s gives {latency_s} although there are requests")
        now_s = self._clock()
        before_s = self._polled_s
        self._polled_s = now_s
        if before_s is not None:
            self._remainder += rate_rps * (now_s - before_s)
        requests = math.floor(self._remainder)
        self._remainder -= requests
        latency_ms = round(min(1000 * latency_s, MAX_TIME_MS))
        traffic = Traffic(Counter({latency_ms: requests})) if requests else Traffic()
        return Sample(0, 0, requests, traffic, broken=before_s is None, lag_s=settings.lag_s)

    def _query(self, key: str, query: str) -> float:
        """Return the one number that a query gives. `key` names the query in errors."""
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
