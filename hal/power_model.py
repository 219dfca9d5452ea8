"""Rails computed from frequency and load, for the mock and for boards without a sensor."""

import math
from collections.abc import Callable, Sequence

from joulepace.hal.board import Cluster, CpuTime, Rail, power_cell, utilisation
from joulepace.hal.spec import BoardSpec, ClusterSpec

# Five ticks of the kernel's CPU accounting.
PERIOD_S = 0.05
BASE_RAIL = "base"


def cluster_power_w(spec: ClusterSpec, freq_khz: int, busy_share: float) -> float:
    model = spec.model
    points = zip(spec.freqs_mhz, model.voltages_mv, strict=True)
    volts = min(points, key=lambda point: abs(point[0] * 1000 - freq_khz))[1] / 1000
    per_v2_ghz = model.active_w_per_v2_ghz * busy_share * len(spec.cpus) + model.clock_w_per_v2_ghz
    return volts**2 * per_v2_ghz * freq_khz / 1e6 + model.leakage_w_per_v * volts


class ModelledRails:
    def __init__(
        self,
        spec: BoardSpec,
        clusters: Sequence[Cluster],
        cpu_times: Callable[[], Sequence[CpuTime | None]],
    ) -> None:
        self._clusters = [
            (index, cluster, known, power_cell())
            for index, cluster in enumerate(clusters)
            if (known := spec.cluster_of(cluster.cpus))
        ]
        self._cpu_times = cpu_times
        self._before = cpu_times()
        self._cells = {known.name: cell for _, _, known, cell in self._clusters}
        for name, power_w in {**spec.constant_rails_w, BASE_RAIL: spec.base_w}.items():
            self._cells[name] = power_cell()
            self._cells[name][0] = power_w
        self.rails = [Rail(name, cell, PERIOD_S) for name, cell in self._cells.items()]

    def refresh(self) -> None:
        """Publish the mean power since the last call, as an averaging sensor does."""
        after = self._cpu_times()
        for index, cluster, known, cell in self._clusters:
            busy_share = utilisation(self._before[index], after[index])
            freq_khz = cluster.current_khz()
            if busy_share is None or freq_khz is None:
                cell[0] = math.nan
            else:
                cell[0] = cluster_power_w(known, freq_khz, busy_share)
        self._before = after

    def processor_w(self) -> float:
        return sum(cell[0] for name, cell in self._cells.items() if name != BASE_RAIL)
