"""A case says what to simulate. It is read from a TOML file, or a mapping with the same keys."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from joulepace.common.files import TOML_FORMAT, TomlFormat, blaming, read_toml
from joulepace.common.schema import FieldError, Rule, check, parse, whole
from joulepace.qtm.cases_2d import Free2D, Packet2D, Potential2D
from joulepace.qtm.packets import Gaussian, Packet, Scale, Signed
from joulepace.qtm.potentials import Free, Potential, Sech2

# With fewer particles, one stencil covers most of a 2-D packet.
MIN_PLANE_PARTICLES = 200
# In a 2-D case these keys may hold one number, which then applies to both axes.
_ISOTROPIC_KEYS = {"initial": ("sigma",), "potential": ("omega", "k4")}

Particles = Annotated[int, whole(11, 10_000_000)]
Steps = Annotated[int, whole(0, 1_000_000_000)]
Span = Annotated[
    tuple[Signed, ...],
    Rule("two numbers, the lower first", lambda ends: len(ends) == 2 and ends[0] < ends[1]),
]
Spans = Annotated[
    tuple[Span, ...],
    Rule(
        "[[x low, x high], [y low, y high]], since the case is 2-D", lambda spans: len(spans) == 2
    ),
]


@dataclass(frozen=True, kw_only=True)
class _CaseBase:
    """These are the keys that 1-D and 2-D cases share."""

    format: TomlFormat = TOML_FORMAT
    # The name is a label for the user, and has no effect on the run.
    name: str | None = None
    mass: Scale
    dt: Scale
    steps: Steps
    adaptive: bool = False


@dataclass(frozen=True, kw_only=True)
class LineCase(_CaseBase):
    """This is a case in one dimension. Its fields are the keys of a case file."""

    particles: Particles = 501
    particle_interval: Span | None = None
    initial: Packet
    potential: Potential = dataclasses.field(default_factory=Free)

    @property
    def bounds(self) -> tuple[float, ...]:
        """Return the lowest and the highest initial position of a particle."""
        if self.particle_interval:
            return self.particle_interval
        packet = self.initial
        return packet.x0 - packet.half_extent, packet.x0 + packet.half_extent


@dataclass(frozen=True, kw_only=True)
class PlaneCase(_CaseBase):
    """This is a case in two dimensions. Its fields are the keys of a case file."""

    particles: Particles = 4000
    particle_interval: Spans | None = None
    initial: Packet2D
    potential: Potential2D = dataclasses.field(default_factory=Free2D)

    def __post_init__(self) -> None:
        if self.particles < MIN_PLANE_PARTICLES:
            problem = f"{self.particles} is too few; a 2-D case needs {MIN_PLANE_PARTICLES} or more"
            raise FieldError(problem, "particles")
        if self.adaptive:
            raise FieldError("only a 1-D case can be adaptive; leave this key out", "adaptive")

    @property
    def bounds(self) -> tuple[tuple[float, ...], ...]:
        """Return (low, high) for each axis of the ellipse that the particles fill at the start."""
        if self.particle_interval:
            return self.particle_interval
        axes = zip(self.initial.x0, self.initial.half_extent.tolist(), strict=True)
        return tuple((x0 - half_extent, x0 + half_extent) for x0, half_extent in axes)


Case = LineCase | PlaneCase

# A packet of a proton's mass meets a barrier as high as its own mean kinetic energy.
DEFAULT_CASE = LineCase(
    mass=2000.0,
    dt=0.15,
    steps=10_000,
    initial=Gaussian(sigma=0.25, momentum=12.0),
    potential=Sech2(height=0.036, alpha=0.5, xb=6.0),
)


def load_case(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    particles: int | None = None,
    steps: int | None = None,
) -> Case:
    """Read and check a case, or take the built-in one if `source` is None.

    `particles` and `steps` override the case's own values.
    """
    case: Case
    if source is None:
        case = DEFAULT_CASE
    elif isinstance(source, str | os.PathLike):
        with blaming(Path(source)):
            case = _parse_case(read_toml(Path(source)))
    else:
        case = _parse_case(source)
    return dataclasses.replace(
        case,
        particles=case.particles if particles is None else check("particles", Particles, particles),
        steps=case.steps if steps is None else check("steps", Steps, steps),
    )


def _parse_case(data: Mapping[str, Any]) -> Case:
    """Parse a case, which is 2-D if any value in its `initial` table is a pair."""
    initial = data.get("initial") if isinstance(data, Mapping) else None
    values = initial.values() if isinstance(initial, Mapping) else ()
    if not any(isinstance(value, list | tuple) for value in values):
        return parse(LineCase, data)
    expanded = dict(data)
    for name, keys in _ISOTROPIC_KEYS.items():
        table = data.get(name)
        if isinstance(table, Mapping):
            pairs = {key: _as_pair(table[key]) for key in keys if key in table}
            expanded[name] = {**table, **pairs}
    return parse(PlaneCase, expanded)


def _as_pair(value: object) -> object:
    return (value, value) if isinstance(value, int | float) else value
