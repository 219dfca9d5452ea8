"""What a board file says about a kind of board."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

# Where a meter's channel feeds the machine that reads it.
SELF = "self"

# The INA231 and its relatives.
ChipKind = Literal["ina231", "ina219", "ina220", "ina226", "ina230", "ina260"]
CHIPS: tuple[str, ...] = get_args(ChipKind)
# What their address pins can select.
I2C_ADDRESSES = range(0x40, 0x50)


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
    freqs_mhz: tuple[int, ...] = ()
    model: ClusterModel | None = None
    # What a policy picks from by default.
    actions_mhz: tuple[int, ...] | None = None
    # Without `actions_mhz`: true spreads them over the kernel's list, false holds it at its top.
    steered: bool = False
    # Work for each cycle, as the device tree's capacity-dmips-mhz gives it.
    capacity: int = 1024


@dataclass(frozen=True)
class SensorSpec:
    rail: str
    i2c_address: int
    # The controller's name, such as "12c70000.i2c". Bus numbers move between kernels.
    i2c_bus: str | None = None
    shunt_ohm: float | None = None
    chip: ChipKind = "ina231"


@dataclass(frozen=True)
class MeterSpec:
    model: Literal["smartpower2", "smartpower3"]
    port: str
    baud: int = 115_200
    # The node that each channel feeds. With neither, channel 0 feeds this machine.
    ch0: str | None = None
    ch1: str | None = None

    @property
    def nodes(self) -> dict[int, str]:
        named = {channel: node for channel, node in enumerate((self.ch0, self.ch1)) if node}
        return named or {0: SELF}


@dataclass(frozen=True)
class BoardSpec:
    format: int = 1
    name: str = ""
    # The bundled board file that gives every key that this one leaves out.
    extends: str | None = None
    # Entries of the device tree's `compatible`.
    compatible: tuple[str, ...] = ()
    # For machines without a device tree: `vendor_id` in /proc/cpuinfo.
    cpu_vendors: tuple[str, ...] = ()
    cluster: tuple[ClusterSpec, ...] = ()
    # The firmware slows the clock without telling the kernel.
    firmware_clock: bool = False
    ina231: tuple[SensorSpec, ...] = ()
    # `vcgencmd pmic_read_adc` gives its rails.
    pmic: bool = False
    meter: tuple[MeterSpec, ...] = ()
    # The node whose meter feeds this board.
    metered_by: str | None = None
    # The rails that add up to the board's power, where the drivers' own choice is wrong.
    total: tuple[str, ...] | None = None
    # What the model adds for all that is on no rail.
    base_w: float = 0.0
    # Rails that the model takes as constant.
    constant_rails_w: dict[str, float] = field(default_factory=dict)

    def cluster_of(self, cpus: Sequence[int]) -> ClusterSpec | None:
        return next((each for each in self.cluster if cpus[0] in each.cpus), None)

    def models(self, cpus: Sequence[int]) -> bool:
        known = self.cluster_of(cpus)
        return bool(known and known.model)
