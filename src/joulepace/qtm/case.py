"""What to simulate: a case file, or a mapping with the same keys."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from joulepace.common.files import TOML_FORMAT, TomlFormat, blaming, read_toml
from joulepace.common.schema import FieldError, Rule, check, parse, whole
from joulepace.qtm import cases_2d as planar
from joulepace.qtm.packets import Gaussian, Packet, Scale, Signed
from joulepace.qtm.potentials import Free, Potential, Sech2

# With fewer, one stencil covers most of a 2-D packet.
MIN_PLANE_PARTICLES = 200
# Keys of a 2-D case for which one number can only mean the same on both axes.
_ISOTROPIC = {"initial": ("sigma",), "potential": ("omega", "k4")}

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
class _Common:
    format: TomlFormat = TOML_FORMAT
    # A label for the user's own benefit.
    name: str | None = None
    mass: Scale
    dt: Scale
    steps: Steps
    adaptive: bool = False


@dataclass(frozen=True, kw_only=True)
class LineCase(_Common):
    particles: Particles = 501
    particle_interval: Span | None = None
    initial: Packet
    potential: Potential = dataclasses.field(default_factory=Free)

    @property
    def ends(self) -> tuple[float, ...]:
        x0, reach = self.initial.x0, self.initial.reach
        return self.particle_interval or (x0 - reach, x0 + reach)


@dataclass(frozen=True, kw_only=True)
class PlaneCase(_Common):
    particles: Particles = 4000
    particle_interval: Spans | None = None
    initial: planar.Packet
    potential: planar.Potential = dataclasses.field(default_factory=planar.Free)

    def __post_init__(self) -> None:
        if self.particles < MIN_PLANE_PARTICLES:
            problem = f"{self.particles} is too few; a 2-D case needs {MIN_PLANE_PARTICLES} or more"
            raise FieldError(problem, "particles")
        if self.adaptive:
            raise FieldError("only a 1-D case can be adaptive; leave this key out", "adaptive")

    @property
    def ends(self) -> tuple[tuple[float, ...], ...]:
        axes = zip(self.initial.x0, self.initial.reach.tolist(), strict=True)
        return self.particle_interval or tuple((x0 - reach, x0 + reach) for x0, reach in axes)


Case = LineCase | PlaneCase

# A proton's mass, meeting a barrier as high as its own mean kinetic energy.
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
    case: Case
    if source is None:
        case = DEFAULT_CASE
    elif isinstance(source, str | os.PathLike):
        with blaming(Path(source)):
            case = _parse(read_toml(Path(source)))
    else:
        case = _parse(source)
    return dataclasses.replace(
        case,
        particles=case.particles if particles is None else check("particles", Particles, particles),
        steps=case.steps if steps is None else check("steps", Steps, steps),
    )


def _parse(data: Mapping[str, Any]) -> Case:
    """A pair anywhere in `initial` makes a case 2-D."""
    initial = data.get("initial") if isinstance(data, Mapping) else None
    values = initial.values() if isinstance(initial, Mapping) else ()
    if not any(isinstance(value, list | tuple) for value in values):
        return parse(LineCase, data)
    tables = {
        name: {key: _paired(value) if key in keys else value for key, value in data[name].items()}
        for name, keys in _ISOTROPIC.items()
        if isinstance(data.get(name), Mapping)
    }
    return parse(PlaneCase, {**data, **tables})


def _paired(value: object) -> object:
    return (value, value) if isinstance(value, int | float) else value
