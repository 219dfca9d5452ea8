"""Formats numbers as text, for reports and for the commands' tables."""

import math
from collections.abc import Mapping, Sequence

from joulepace.wire.node_info import Basis

# Each unit is its size and its name, and the largest comes first.
Units = Sequence[tuple[float, str]]

JOULES: Units = ((1e9, "GJ"), (1e6, "MJ"), (1e3, "kJ"), (1, "J"), (1e-3, "mJ"))
SECONDS: Units = ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "µs"))

BASIS_TEXT: dict[Basis, str] = {
    "measured": "measured by sensors",
    "modelled": "estimated by a power model, not measured",
}


def unit_for(largest: float, units: Units) -> tuple[float, str]:
    """Return the largest unit of which `largest` is at least two, or else the smallest."""
    for size, name in units:
        if abs(largest) >= 2 * size:
            return size, name
    return units[-1]


def amount(value: float | None, units: Units) -> str:
    """Format a quantity in the unit that suits it, such as "3.6 MJ", or None as "unknown"."""
    if value is None:
        return "unknown"
    # Zero is shown in the base unit, which is the one that 2 gets.
    size, name = unit_for(value or 2, units)
    scaled = value / size
    return f"{scaled:,.0f} {name}" if abs(scaled) >= 100 else f"{scaled:.3g} {name}"


def counted(count: float, noun: str) -> str:
    """Format a count with its noun, such as "1 node" or "1,000 nodes"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None, spec: str = ".0f", unit: str = "") -> str:
    """Format a number by the format specification `spec`, or None as a dash."""
    return "-" if value is None else f"{value:{spec}}{unit}"


def technique_shares(uses: Mapping[str, int], calls: int) -> str:
    """List the three most used techniques, each with its share of the calls."""
    ranked = sorted(uses, key=lambda name: -uses[name])
    shares = (f"{name} {uses[name] / calls:.0%}" for name in ranked[:3])
    return ", ".join(shares).replace(" 0%", " <1%")


def served(requests: float, failed: float) -> str:
    """Format the number of requests that were answered, and of any that failed."""
    return f"{requests - failed:,.0f}" + (f" ({math.ceil(failed):,} failed)" if failed else "")
