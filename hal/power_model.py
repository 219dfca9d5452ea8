"""Computes power from frequency and load, for the mock and for boards without a sensor."""

import math
from collections.abc import Callable, Sequence

from joulepace.hal.board import Cluster, CpuTime, utilisation
from joulepace.hal.rails import Cell, Feed, Rail
from joulepace.hal.spec import BASE_RAIL, BoardSpec, ClusterSpec

__all__ = ["BASE_RAIL", "PERIOD_S", "ModelledRails", "cluster_power_w"]

# The model's period is five ticks of the kernel's CPU accounting.
PERIOD_S = 0.05


def cluster_power_w(spec: ClusterSpec, freq_khz: int, busy_share: float) -> float:
    """Return a cluster's modelled power, at the voltage of the nearest listed frequency."""
    model = spec.model
    assert model
    points = zip(spec.freqs_mhz, model.voltages_mv, strict=True)
    volts = min(points, key=lambda point: abs(point[0] * 1000 - freq_khz))[1] / 1000
    per_v2_ghz = model.active_w_per_v2_ghz * busy_share * len(spec.cpus) + model.clock_w_per_v2_ghz
    return volts**2 * per_v2_ghz * freq_khz / 1e6 + model.leakage_w_per_v * volts


class ModelledRails(Feed):
    """A feed whose rails come from the board file, which must have a model for every cluster."""

    period_s = PERIOD_S

    def __init__(
        self,
        spec: BoardSpec,
        clusters: Sequence[Cluster],
        cpu_times: Callable[[], Sequence[CpuTime | None]],
    ) -> None:
        self._clusters = [
            (cluster, known) for cluster in clusters if (known := spec.cluster_of(cluster.cpus))
        ]
        self._cpu_times = cpu_times
        self._before: Sequence[CpuTime | None] | None = None
        self._constant_w = {**spec.constant_rails_w, BASE_RAIL: spec.base_w}
        names = [*(known.name for _, known in self._clusters), *self._constant_w]
        self._cells = {name: Cell() for name in names}
        self.rails = [Rail(name, cell, PERIOD_S, "model") for name, cell in self._cells.items()]

    def refresh(self, now_s: float) -> None:
        """Publish the mean power since the last call, as an averaging sensor does."""
        before = self._before
        self._before = self._cpu_times()
        if before is None or before == self._before:
            return
        powers_w = dict.fromkeys(self._cells, 0.0) | self._constant_w
        for (cluster, known), old, new in zip(self._clusters, before, self._before, strict=True):
            busy_share = utilisation(old, new)
            freq_khz = cluster.current_khz()
            if busy_share is not None and freq_khz is not None:
                # On x86, each CPU of the file's cluster is a policy of its own.
                share = len(cluster.cpus) / len(known.cpus)
                powers_w[known.name] += share * cluster_power_w(known, freq_khz, busy_share)
            elif cluster.is_online():
                powers_w[known.name] = math.nan
        for name, cell in self._cells.items():
            cell.publish(powers_w[name])

    def processor_w(self) -> float:
        """Return the power of all rails but the base, which is what heats the processor."""
        return sum(cell.power_w for name, cell in self._cells.items() if name != BASE_RAIL)
