"""What a board file says about a kind of board."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClusterModel:
    """Power = V^2 (active x busy cores x GHz + clock x GHz) + leakage x V."""

    active_w_per_v2_ghz: float
    clock_w_per_v2_ghz: float
    leakage_w_per_v: float
    # One for each of the cluster's `freqs_mhz`.
    voltages_mv: tuple[int, ...]


@dataclass(frozen=True)
class ClusterSpec:
    name: str
    cpus: tuple[int, ...]
    # For the mock and the model. A real board's own list wins, since kernels differ.
    freqs_mhz: tuple[int, ...]
    model: ClusterModel
    # What a policy picks from by default. Without it, the cluster is held at its top.
    actions_mhz: tuple[int, ...] | None = None


@dataclass(frozen=True)
class SensorSpec:
    rail: str
    i2c_address: int


@dataclass(frozen=True)
class BoardSpec:
    format: int
    name: str
    # The first entry of the device tree's `compatible`.
    compatible: str
    cluster: tuple[ClusterSpec, ...]
    ina231: tuple[SensorSpec, ...] = ()
    # What the model adds for all that is on no rail.
    base_w: float = 0.0
    # Rails that the model takes as constant.
    constant_rails_w: dict[str, float] = field(default_factory=dict)

    def cluster_of(self, cpus: Sequence[int]) -> ClusterSpec | None:
        return next((each for each in self.cluster if cpus[0] in each.cpus), None)
