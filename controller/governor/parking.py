"""Parking: takes nodes out of service when fewer would do. It does no I/O.

A node goes through draining to idle, and comes back through returning. With power commands it goes
on through stopping to off, and comes back through waking and booting.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from joulepace.common.schema import FieldError, Name, Rule, between, whole
from joulepace.controller.governor.policies.base import Policy

Phase = Literal["draining", "idle", "stopping", "off", "waking", "booting", "returning"]
Admin = Literal["ready", "drain", "maint", "absent"]
# "ready-when-up" leaves it to the balancer's health checks to let requests in.
Verb = Literal["drain", "maint", "ready", "ready-when-up", "power-off", "wake"]
Program = Annotated[
    tuple[str, ...],
    Rule(
        'a program and its arguments, such as ["ssh", "{node}", "poweroff"]',
        lambda words: words and words[0] and all(word.isprintable() for word in words),
    ),
]

# Fewer nodes must have been enough for this many intervals before one is parked.
CALM_INTERVALS = 3
# Parking a node takes this much more headroom than keeping it parked, so that it does not flap.
HYSTERESIS = 1.1
# How many intervals a board gets to shut down, and to boot before it is woken again.
SHUTDOWN_INTERVALS = 3
BOOT_INTERVALS = 6
# A change in the number of nodes must save this share of one node's power.
WORTHWHILE = 0.01
# Until it is measured, an idled node is taken to draw this share of a serving one without requests.
UNTRIED_IDLE = 0.95


@dataclass(frozen=True)
class ParkingSettings:
    enabled: bool = True
    min_nodes: Annotated[int, whole(1, 10_000)] = 1
    # The nodes in service must be able to carry this many times the load.
    headroom: Annotated[float, between(1, 10)] = 1.15
    power_off: Program | None = None
    wake: Program | None = None
    # HAProxy's names for the nodes whose agents are named otherwise.
    servers: dict[Name, Name] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.power_off) != bool(self.wake):
            missing = "wake" if self.power_off else "power_off"
            raise FieldError("missing; power_off and wake go together", missing)


class ServerState(NamedTuple):
    admin: Admin
    healthy: bool
    # Running or queued.
    requests: int
    # Whether the balancer checks its health.
    checked: bool = True


class Command(NamedTuple):
    verb: Verb
    node: str


_WOKEN = ("waking", "booting")
_ABSENT = ServerState("absent", False, 0)
# What the balancer may show for a node of ours. A crash can fall between a phase and its command.
_OURS: dict[Phase, tuple[str, ...]] = {
    "draining": ("drain",),
    "idle": ("drain",),
    "stopping": ("drain", "maint"),
    "returning": ("drain", "maint"),
}


class Parker:
    def __init__(
        self,
        settings: ParkingSettings,
        nodes: Sequence[str],
        interval_s: float,
        phases: Mapping[str, Phase] | None = None,
    ) -> None:
        """`phases` are those left by an earlier run. Their nodes are brought back first."""
        # Only the nodes that we have taken out. It must be stored before any command is obeyed.
        self.phases = dict(phases or {})
        self._settings = settings
        self._nodes = nodes
        self._interval_s = interval_s
        self._recalled = set(self.phases)
        # A board that an earlier run has woken is overdue, if it is not up by now.
        self._since_s = {node: -math.inf for node, phase in self.phases.items() if phase in _WOKEN}
        # When all serving nodes were last needed, or might have been, and when we last knew.
        self._needed_s = self._planned_s = -math.inf
        self._idle_w: float | None = None

    def is_parked(self, node: str) -> bool:
        """Whether it has no requests and gets none, so that it may run at its slowest."""
        return self.phases.get(node) in ("idle", "stopping", "off")

    def on_sample(
        self,
        policy: Policy | None,
        servers: Mapping[str, ServerState],
        online: Mapping[str, float | None],
        now_s: float,
    ) -> list[Command]:
        """`servers` must show the effect of all earlier commands, and `online` has each node's
        power. With no policy, every node is recalled.
        """
        for node, phase in self.phases.items():
            if phase == "idle" and self._age(node, now_s) >= 1 and (power_w := online.get(node)):
                self._idle_w = (
                    power_w if self._idle_w is None else 0.9 * self._idle_w + 0.1 * power_w
                )
        serving = [
            node
            for node in self._nodes
            if node not in self.phases
            and node in online
            and servers.get(node, _ABSENT)[:2] == ("ready", True)
        ]
        to_park = self._plan(policy, serving, now_s)
        commands = []
        for node in list(self.phases):
            verbs = self._advance(node, servers.get(node, _ABSENT), node in online, now_s)
            commands += [Command(verb, node) for verb in verbs]
        if to_park:
            self._enter(to_park, "draining", now_s)
            commands.append(Command("drain", to_park))
        return commands

    def shutdown_left_s(self, now_s: float) -> float:
        """How long a board may still be shutting down, and deaf to a wake-up."""
        ages = [self._age(node, now_s) for node, phase in self.phases.items() if phase == "off"]
        return max(0.0, SHUTDOWN_INTERVALS - min(ages, default=math.inf)) * self._interval_s

    def undo(self, servers: Mapping[str, ServerState]) -> list[Command]:
        """For the controller's exit: what puts back all that we took out."""
        commands = []
        for node, phase in self.phases.items():
            admin = servers.get(node, _ABSENT).admin
            if phase not in _OURS:
                commands.append(Command("wake", node))
                commands += (
                    [Command("ready-when-up", node)]
                    if admin == "maint" and phase != "booting"
                    else []
                )
            elif admin in _OURS[phase]:
                commands.append(Command("ready", node))
        return commands

    def _plan(self, policy: Policy | None, serving: Sequence[str], now_s: float) -> str | None:
        """Recalls nodes as needed, and returns the one to park, if any."""
        settings = self._settings
        if policy is None or not settings.enabled:
            self._recalled |= set(self.phases)
            self._needed_s = now_s
            return None
        # Time in which we were frozen, or could not reach the balancer, is not known to be calm.
        if now_s - self._planned_s > 2 * self._interval_s:
            self._needed_s = now_s
        self._planned_s = now_s
        # A board that is overdue may never boot, so it no longer stands in for one.
        count = len(serving) + sum(
            self._age(node, now_s) < BOOT_INTERVALS for node in self._recalled
        )
        away = [node for node in self.phases if node not in self._recalled]
        present_w = self._power_w(policy, count, settings.headroom)
        if away and (present_w is None or self._is_cheaper(policy, count + 1, 1.0, present_w)):
            # One that is still running is back soonest.
            node = min(away, key=lambda node: self.phases[node] == "off")
            self._recalled.add(node)
        can_spare = (
            len(serving) > settings.min_nodes
            and not self._recalled
            and present_w is not None
            and self._is_cheaper(policy, count - 1, settings.headroom * HYSTERESIS, present_w)
        )
        if not can_spare:
            self._needed_s = now_s
        if now_s - self._needed_s < CALM_INTERVALS * self._interval_s:
            return None
        self._needed_s = now_s
        return serving[-1]

    def _power_w(self, policy: Policy, count: int, headroom: float) -> float | None:
        if count < self._settings.min_nodes:
            return None
        serving_w = policy.cluster_power_w(count, headroom)
        parked_w = 0.0
        if not self._settings.power_off:
            parked_w = self._idle_w or UNTRIED_IDLE * policy.idle_power_w()
        return None if serving_w is None else serving_w + (len(self._nodes) - count) * parked_w

    def _is_cheaper(self, policy: Policy, count: int, headroom: float, than_w: float) -> bool:
        power_w = self._power_w(policy, count, headroom)
        return power_w is not None and power_w < (1 - WORTHWHILE / len(self._nodes)) * than_w

    def _advance(self, node: str, server: ServerState, online: bool, now_s: float) -> list[Verb]:
        phase = self.phases[node]
        if phase not in _OURS:
            return self._advance_unpowered(node, server, online, now_s)
        if server.admin not in _OURS[phase]:
            # It is back: by our command, a reload, or the operator, who now owns its state.
            self.forget(node)
        elif node in self._recalled:
            if phase != "returning":
                self._enter(node, "returning", now_s)
            return ["ready"]
        elif server.requests:
            self.phases[node] = "stopping" if phase == "stopping" else "draining"
        # Without health checks, nothing would keep requests from a board that is still booting.
        elif not (self._settings.power_off and server.checked):
            self.phases[node] = "idle"
        elif server.admin == "drain":
            # Draining still lets sticky clients in, and maintenance does not.
            self._enter(node, "stopping", now_s)
            return ["maint"]
        else:
            self._enter(node, "off", now_s)
            return ["power-off"]
        return []

    def _advance_unpowered(
        self, node: str, server: ServerState, online: bool, now_s: float
    ) -> list[Verb]:
        age = self._age(node, now_s)
        if self.phases[node] == "off":
            # A wake-up sent to a board that is still shutting down would be lost.
            if node in self._recalled and (not online or age >= SHUTDOWN_INTERVALS):
                self._enter(node, "waking", now_s)
                return ["wake", "ready-when-up"] if server.admin == "maint" else ["wake"]
            # A reload forgets that the server is switched off.
            return ["maint"] if server.admin == "ready" and node not in self._recalled else []
        if self.phases[node] == "waking" and server.admin in ("drain", "maint"):
            return ["ready-when-up"]
        # Once the server has been seen ready, any other state is the operator's.
        self.phases[node] = "booting"
        if server.admin != "ready" or (online and server.healthy):
            self.forget(node)
        elif age >= 2 * BOOT_INTERVALS:
            self._since_s[node] = now_s - BOOT_INTERVALS * self._interval_s
            return ["wake"]
        return []

    def _age(self, node: str, now_s: float) -> float:
        """Of its phase, in intervals."""
        return (now_s - self._since_s.setdefault(node, now_s)) / self._interval_s

    def _enter(self, node: str, phase: Phase, now_s: float) -> None:
        self.phases[node], self._since_s[node] = phase, now_s

    def forget(self, node: str) -> None:
        self.phases.pop(node, None)
        self._recalled.discard(node)
