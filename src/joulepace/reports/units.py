"""Amounts in the unit that suits them."""

from collections.abc import Sequence

from joulepace.wire.node_info import Basis

Units = Sequence[tuple[float, str]]

JOULES: Units = ((1e9, "GJ"), (1e6, "MJ"), (1e3, "kJ"), (1, "J"), (1e-3, "mJ"))
SECONDS: Units = ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "µs"))

ORIGIN: dict[Basis, str] = {
    "measured": "measured by sensors",
    "modelled": "estimated by a power model, not measured",
}


def unit_for(largest: float, units: Units) -> tuple[float, str]:
    return next((each for each in units if abs(largest) >= 2 * each[0]), units[-1])


def amount(value: float | None, units: Units) -> str:
    if value is None:
        return "unknown"
    size, name = unit_for(value or 2, units)
    scaled = value / size
    return f"{scaled:,.0f} {name}" if abs(scaled) >= 100 else f"{scaled:.3g} {name}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
