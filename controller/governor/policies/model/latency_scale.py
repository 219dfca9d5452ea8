"""Learns how long a service's requests would take at full speed with no queue."""

import math
from typing import Any

import numpy as np

from joulepace.controller.governor.traffic import MIN_LATENCY_MS, Traffic

# All of these are in ln(time). The mean drifts this much in a sample, one request differs this much
# from it, and a whole sample differs this much however many requests it has.
DRIFT_STDDEV = 0.015
REQUEST_STDDEV = 0.4
SAMPLE_STDDEV = 0.03
# A sample that is this many standard deviations too slow shows a change, and is believed at once.
JUMP_STDDEVS = 3.5
# Rounding gives this standard deviation to the summed time of requests known by HAProxy's averages.
ROUNDING_STDDEV_MS = 300
# The histogram of ln(a request's time / the mean) has bins of this width, within this range.
BIN_WIDTH = 0.02
MAX_LOG_RATIO = 5.0
# It forgets after about this many requests and this many samples, whichever takes longer. Even
# with hardly any traffic, it forgets after the last number of samples.
MEMORY_REQUESTS = 5000
MIN_MEMORY_SAMPLES = 100
MAX_MEMORY_SAMPLES = 500
# A quantile is read from the histogram only if this many requests lie above it.
MIN_TAIL_REQUESTS = 4
# Beyond that, the share of requests above a time is taken to fall as this power of the time.
TAIL_INDEX = 8.0
# With fewer requests than this, a rare slow kind may not have shown yet, so the power is lower.
WELL_KNOWN_REQUESTS = 400
CAUTIOUS_TAIL_INDEX = 5.0
# With hardly any requests, the median request is taken to be this many times the mean.
ASSUMED_MEDIAN_RATIO = 1.2

_BINS = round(2 * MAX_LOG_RATIO / BIN_WIDTH)
_RATIOS = np.exp(np.arange(_BINS) * BIN_WIDTH - MAX_LOG_RATIO)


class LatencyScale:
    """Estimates the distribution of latency, with the slowdown under which it was seen divided out.

    The mean follows a change within a sample or two, by a Kalman filter. The shape around the mean
    needs thousands of requests, so it is kept for longer, in a histogram. Both forget, so that no
    early bad luck lasts.
    """

    def __init__(self) -> None:
        self._log_mean_ms = 0.0
        self._variance = math.inf
        self._counts = np.zeros(_BINS)

    @property
    def is_known(self) -> bool:
        """Whether any request has been seen."""
        return self._variance < math.inf

    def mean_ms(self, z_score: float = 0.0) -> float:
        """Return the mean time at full speed, `z_score` standard deviations high."""
        return math.exp(self._log_mean_ms + z_score * math.sqrt(self._variance))

    def observe(self, traffic: Traffic, slowdown: float) -> None:
        """Learn from one sample's answers, which are taken to have been slowed by that factor."""
        count = traffic.answered
        self._variance += DRIFT_STDDEV**2
        mean_ms = max(traffic.answered_total_ms / count, MIN_LATENCY_MS)
        variance = REQUEST_STDDEV**2 / count + SAMPLE_STDDEV**2
        if traffic.estimated:
            variance += (ROUNDING_STDDEV_MS / traffic.estimated / mean_ms) ** 2
        residual = math.log(mean_ms / slowdown) - self._log_mean_ms
        if self.is_known:
            self._add_to_shape(traffic, slowdown)
        if not self.is_known or residual > JUMP_STDDEVS * math.sqrt(self._variance + variance):
            self._log_mean_ms += residual
            self._variance = variance
            return
        if -residual > JUMP_STDDEVS * math.sqrt(self._variance + variance):
            self._variance += variance
        gain = self._variance / (self._variance + variance)
        self._log_mean_ms += gain * residual
        self._variance *= 1 - gain

    def ratio_exceeded_by(self, share: float) -> float:
        """Return the multiple of the mean that this share of the requests exceeds."""
        above = self._counts[::-1].cumsum()
        total = float(above[-1])
        if total < 2 * MIN_TAIL_REQUESTS:
            return float(ASSUMED_MEDIAN_RATIO * (0.5 / share) ** (1 / CAUTIOUS_TAIL_INDEX))
        # Beyond the requests that were seen, the tail is extended by a power law.
        index = TAIL_INDEX if total > WELL_KNOWN_REQUESTS else CAUTIOUS_TAIL_INDEX
        seen_share = max(share, MIN_TAIL_REQUESTS / total)
        bins_above = int(np.searchsorted(above, seen_share * total))
        ratio = math.exp(MAX_LOG_RATIO - bins_above * BIN_WIDTH)
        return float(ratio * (seen_share / share) ** (1 / index))

    def variability(self) -> float:
        """Return the square of the times' coefficient of variation, or 1 while that is unknown."""
        if self._counts.sum() < 2 * MIN_TAIL_REQUESTS:
            return 1.0
        mean = np.average(_RATIOS, weights=self._counts)
        return float(np.average(_RATIOS**2, weights=self._counts) / mean**2 - 1)

    def export(self) -> dict[str, Any] | None:
        """Return what it has learned, in a form that JSON can hold."""
        if not self.is_known:
            return None
        used = np.flatnonzero(self._counts > 1e-3).tolist()
        counts = [[index, round(float(self._counts[index]), 3)] for index in used]
        return {"log_mean_ms": self._log_mean_ms, "counts": counts}

    def load(self, saved: dict[str, Any]) -> None:
        """Restore what `export` returned, allowing that the service has changed since."""
        log_mean_ms = float(saved["log_mean_ms"])
        counts = np.zeros(_BINS)
        for index, count in saved["counts"]:
            if not (index in range(_BINS) and 0 <= count < math.inf):
                raise ValueError("the histogram of latencies is damaged")
            counts[int(index)] = count
        if not abs(log_mean_ms) < 30:
            raise ValueError("the mean latency is damaged")
        self._log_mean_ms = log_mean_ms
        self._variance = REQUEST_STDDEV**2
        self._counts = counts

    def _add_to_shape(self, traffic: Traffic, slowdown: float) -> None:
        if not traffic.answered_ms:
            return
        times_ms = np.maximum(np.fromiter(traffic.answered_ms, float), MIN_LATENCY_MS)
        counts = np.fromiter(traffic.answered_ms.values(), float)
        log_ratios = np.log(times_ms / slowdown) - self._log_mean_ms
        bins = ((log_ratios + MAX_LOG_RATIO) / BIN_WIDTH).astype(int).clip(0, _BINS - 1)
        forgotten = min(counts.sum() / MEMORY_REQUESTS, 1 / MIN_MEMORY_SAMPLES)
        self._counts *= 1 - max(forgotten, 1 / MAX_MEMORY_SAMPLES)
        np.add.at(self._counts, bins, counts)
