"""What to simulate: a case file, or a mapping with the same keys."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from joulepace.qtm.packets import Gaussian, Packet, Scale, Signed
from joulepace.qtm.potentials import Free, Potential, Sech2
from joulepace.wire.files import load_toml
from joulepace.wire.schema import Rule, check, parse, whole

FORMAT = 1

Particles = Annotated[int, whole(11, 10_000_000)]
Steps = Annotated[int, whole(0, 1_000_000_000)]
Span = Annotated[
    tuple[Signed, ...],
    Rule("two numbers, the lower first", lambda ends: len(ends) == 2 and ends[0] < ends[1]),
]


@dataclass(frozen=True, kw_only=True)
class Case:
    format: Annotated[
        int, Rule(f"{FORMAT} for this release of joulepace", lambda value: value == FORMAT)
    ] = FORMAT
    # A label for the user's own benefit.
    name: str | None = None
    mass: Scale
    dt: Scale
    steps: Steps
    particles: Particles = 501
    particle_interval: Span | None = None
    initial: Packet
    potential: Potential = dataclasses.field(default_factory=Free)

    @property
    def ends(self) -> tuple[float, ...]:
        x0, reach = self.initial.x0, self.initial.reach
        return self.particle_interval or (x0 - reach, x0 + reach)


# A proton's mass, meeting a barrier as high as its own mean kinetic energy.
DEFAULT_CASE = Case(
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
    if source is None:
        case = DEFAULT_CASE
    elif isinstance(source, str | os.PathLike):
        case = load_toml(Path(source), Case)
    else:
        case = parse(Case, source)
    return dataclasses.replace(
        case,
        particles=case.particles if particles is None else check("particles", Particles, particles),
        steps=case.steps if steps is None else check("steps", Steps, steps),
    )
