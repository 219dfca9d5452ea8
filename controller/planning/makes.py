"""Learns the power of each make of node, whether it serves, idles or is off."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from joulepace.common.schema import Text, between, parse
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.model.rule_planner import CLOCK_EXPONENT
from joulepace.learning.power_fit import PowerFit, load_of

MEMORY_SAMPLES = 2000
# Without a sensor, every make is taken to draw this much at rest, so that fewer nodes is cheaper.
ASSUMED_REST_W = 1.0
ASSUMED_RISE_W = 0.6
# Until they are measured, a node that is idled and one that is off are taken to draw these shares
# of what a serving one does at rest.
ASSUMED_IDLED_SHARE = 0.95
ASSUMED_OFF_SHARE = 0.1
IDLED_SMOOTHING = 0.05
# A rule is taken to keep the cores this busy, but to run at least this share of the top frequency.
USUAL_BUSY_SHARE = 0.7
USUAL_MIN_SPEED = 0.55

_Watts = Annotated[float, between(0, 1e15)]


@dataclass(frozen=True)
class _Saved:
    rest_w: _Watts
    rise_w: _Watts
    unmetered_w: _Watts


@dataclass(frozen=True)
class _AllSaved:
    makes: dict[Text, _Saved]


@dataclass
class MakePower:
    """This is the power of one make, as its readings show it."""

    rest_w: float = ASSUMED_REST_W
    # Busy cores at the top frequency add this.
    rise_w: float = ASSUMED_RISE_W
    # The board draws this much more than its readings show.
    unmetered_w: float = 0.0
    measured_idled_w: float | None = None
    fit: PowerFit = field(default_factory=lambda: PowerFit(MEMORY_SAMPLES))

    @property
    def is_known(self) -> bool:
        """Return whether its watts come from readings."""
        return (self.rest_w, self.rise_w) != (ASSUMED_REST_W, ASSUMED_RISE_W)

    @property
    def idled_w(self) -> float:
        """Return the reading of a node that is parked but not switched off."""
        return self.measured_idled_w or ASSUMED_IDLED_SHARE * self.rest_w

    @property
    def assumed_off_w(self) -> float:
        return ASSUMED_OFF_SHARE * (self.rest_w + self.unmetered_w)

    def serving_w(self, work_share: float) -> float:
        """Return the reading of a node whose work would keep it this busy at the top frequency."""
        speed = min(max(work_share / USUAL_BUSY_SHARE, USUAL_MIN_SPEED), 1.0)
        return self.rest_w + self.rise_w * load_of(work_share / speed**CLOCK_EXPONENT, speed)

    def learn(self, load: float, power_w: float, unmetered_w: float) -> None:
        """Take one reading of a serving node."""
        self.fit.learn(load, power_w)
        self.rest_w = max(self.fit.power_w(0.0), 0.0)
        self.rise_w = self.fit.rise_w
        self.unmetered_w = unmetered_w

    def learn_idled(self, power_w: float) -> None:
        """Take one reading of a node that is parked but running."""
        before_w = self.measured_idled_w or power_w
        self.measured_idled_w = before_w + IDLED_SMOOTHING * (power_w - before_w)


class Makes:
    """This holds a `MakePower` for each make. All services add their readings to it."""

    def __init__(self) -> None:
        self._by_make: defaultdict[str, MakePower] = defaultdict(MakePower)

    def __getitem__(self, make: str) -> MakePower:
        return self._by_make[make]

    def observe(self, nodes: Sequence[NodeView]) -> None:
        """Learn from one sample of a service's nodes."""
        readings = defaultdict(list)
        for node in nodes:
            if not node.power_w or node.utilisation is None:
                continue
            if node.serving:
                busy_share = min(node.utilisation + node.niced_cores / max(node.cores, 1), 1.0)
                load = load_of(busy_share, node.speed)
                readings[node.make].append((node.power_w, load, node.unmetered_w))
            elif node.leased and node.freq_khz == node.lowest_khz:
                self[node.make].learn_idled(node.power_w)
        for make, found in readings.items():
            # The median node stands for them all, so that one wrong sensor changes nothing.
            power_w, load, unmetered_w = sorted(found)[(len(found) - 1) // 2]
            self[make].learn(load, power_w, unmetered_w)

    def export(self) -> dict[str, Any]:
        """Return what is needed to plan for nodes that are off, in a form that JSON can hold."""
        saved = {
            make: vars(_Saved(power.rest_w, power.rise_w, power.unmetered_w))
            for make, power in self._by_make.items()
        }
        return {"makes": saved}

    def load(self, saved: object) -> None:
        """Restore what `export` returned. Raises `FieldError`."""
        for make, kept in parse(_AllSaved, saved, ignore_unknown=True).makes.items():
            self._by_make[make] = MakePower(kept.rest_w, kept.rise_w, kept.unmetered_w)
