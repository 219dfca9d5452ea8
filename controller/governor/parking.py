"""Decides which nodes to take out of a service, and when to bring them back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from joulepace.common.schema import FieldError, Name, Rule, between, whole
from joulepace.controller.governor.policies.base import Policy

# `Parker` explains each phase.
Phase = Literal["draining", "idle", "stopping", "off", "waking", "booting", "returning"]
# This is a server's administrative state in the balancer.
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
PARK_AFTER_INTERVALS = 3
# Parking a node takes this much more headroom than keeping it parked, so that it does not flap.
HYSTERESIS = 1.1
# A board gets this many intervals to shut down, and this many to boot before it is woken again.
SHUTDOWN_INTERVALS = 3
BOOT_INTERVALS = 6
# A change in the number of nodes must save this share of one node's power.
MIN_SAVING_SHARE = 0.01
# Until it is measured, an idled node is taken to draw this share of a serving one without requests.
ASSUMED_IDLE_POWER_SHARE = 0.95


@dataclass(frozen=True)
class ParkingSettings:
    """These are the settings in `[service.parking]`, which docs/configuration.md describes."""

    enabled: bool = True
    min_nodes: Annotated[int, whole(1, 10_000)] = 1
    # The nodes in service must be able to carry this many times the load.
    headroom: Annotated[float, between(1, 10)] = 1.15
    power_off: Program | None = None
    wake: Program | None = None
    # These are HAProxy's names for the nodes whose agents are named otherwise.
    servers: dict[Name, Name] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.power_off) != bool(self.wake):
            missing = "wake" if self.power_off else "power_off"
            raise FieldError("missing; power_off and wake go together", missing)


class ServerState(NamedTuple):
    """This is what the balancer shows for one node's server."""

    admin: Admin
    healthy: bool
    # This counts the requests that are running or queued.
    requests: int
    # This says whether the balancer checks the server's health.
    checked: bool = True


class Command(NamedTuple):
    """A command is one thing for the parker's caller to do to a node."""

    verb: Verb
    node: str


_ABSENT = ServerState("absent", False, 0)
# In these phases the board is running, and the balancer may show these states for it. Some have
# two, because a crash can fall between entering a phase and its command.
_EXPECTED_ADMIN: dict[Phase, tuple[Admin, ...]] = {
    "draining": ("drain",),
    "idle": ("drain",),
    "stopping": ("drain", "maint"),
    "returning": ("drain", "maint"),
}


class Parker:
    """The parker takes nodes out of a service, one at a time, while fewer would use less power.

    A board draws much of its power at any frequency, so only parking saves that part. The parker
    must never cut a request, strand a node, or undo what the operator did in the balancer. It does
    no I/O: it returns commands, and its caller carries them out.

    A node in service has no phase. A parked one is recalled when it is needed again.

        Phase      When                                   Command              Next phase
        (none)     it has been spare for a while          drain                draining
        draining   it has no requests                     -                    idle
        draining   the same, and it can be powered off    maint                stopping
        idle       a sticky client sends a request        -                    draining
        stopping   it has no requests                     power-off            off
        (these 3)  it is recalled                         ready                returning
        returning  the balancer shows it ready            -                    (none)
        off        it is recalled, and has shut down      wake, ready-when-up  waking
        off        a reload has made its server ready     maint                off
        waking     the balancer shows it ready            -                    booting
        booting    it is overdue                          wake                 booting
        booting    it is online and healthy               -                    (none)

    If the operator or a reload changes the server's state of a node that is running or booting,
    the parker forgets that node.
    """

    def __init__(
        self,
        settings: ParkingSettings,
        nodes: Sequence[str],
        interval_s: float,
        phases: Mapping[str, Phase] | None = None,
    ) -> None:
        """Start with the `phases` that an earlier run left, whose nodes are recalled first."""
        # This has only the nodes that we took out. It must be stored before any command is run.
        self.phases = dict(phases or {})
        self._settings = settings
        self._nodes = nodes
        self._interval_s = interval_s
        self._recalled = set(self.phases)
        # A board that an earlier run has woken is overdue, if it is not up by now.
        self._phase_since_s = {
            node: -math.inf for node, phase in self.phases.items() if phase in ("waking", "booting")
        }
        # This is when all serving nodes were last needed, or might have been.
        self._all_needed_s = -math.inf
        self._last_plan_s = -math.inf
        self._idle_w: float | None = None

    def is_parked(self, node: str) -> bool:
        """Return whether a node has no requests and gets none, so that it may run slowest."""
        return self.phases.get(node) in ("idle", "stopping", "off")

    def on_sample(
        self,
        policy: Policy | None,
        servers: Mapping[str, ServerState],
        online: Mapping[str, float | None],
        now_s: float,
    ) -> list[Command]:
        """Advance every node's phase, and return the commands to carry out.

        `servers` must show the effect of all earlier commands. `online` has the power of each node
        that is online. With no policy, every node is recalled.
        """
        self._measure_idle_power(online, now_s)
        serving = []
        for node in self._nodes:
            server = servers.get(node, _ABSENT)
            takes_requests = server.admin == "ready" and server.healthy
            if takes_requests and node in online and node not in self.phases:
                serving.append(node)
        to_park = self._plan(policy, serving, now_s)
        commands = []
        for node, phase in list(self.phases.items()):
            server = servers.get(node, _ABSENT)
            if phase in _EXPECTED_ADMIN:
                verbs = self._advance_running(node, server, now_s)
            else:
                verbs = self._advance_powered_off(node, server, node in online, now_s)
            commands += [Command(verb, node) for verb in verbs]
        if to_park:
            self._enter(to_park, "draining", now_s)
            commands.append(Command("drain", to_park))
        return commands

    def shutdown_left_s(self, now_s: float) -> float:
        """Return how long some board may still be shutting down, and would miss a wake-up."""
        ages = [self._age(node, now_s) for node, phase in self.phases.items() if phase == "off"]
        return max(0.0, SHUTDOWN_INTERVALS - min(ages, default=math.inf)) * self._interval_s

    def undo(self, servers: Mapping[str, ServerState]) -> list[Command]:
        """Return the commands that put every parked node back, for the controller's exit."""
        commands = []
        for node, phase in self.phases.items():
            admin = servers.get(node, _ABSENT).admin
            if phase not in _EXPECTED_ADMIN:
                commands.append(Command("wake", node))
                if admin == "maint" and phase != "booting":
                    commands.append(Command("ready-when-up", node))
            elif admin in _EXPECTED_ADMIN[phase]:
                commands.append(Command("ready", node))
        return commands

    def mark_booting(self, node: str) -> None:
        """Note that `undo` has woken a node, so that the next run checks that it came up."""
        self.phases[node] = "booting"

    def forget(self, node: str) -> None:
        """Drop a node's phase, because it is back in service or the operator has taken it over."""
        self.phases.pop(node, None)
        self._recalled.discard(node)

    def _measure_idle_power(self, online: Mapping[str, float | None], now_s: float) -> None:
        """Keep a moving average of the power of nodes that have been idle for an interval."""
        for node, phase in self.phases.items():
            power_w = online.get(node)
            if phase == "idle" and self._age(node, now_s) >= 1 and power_w:
                if self._idle_w is None:
                    self._idle_w = power_w
                else:
                    self._idle_w = 0.9 * self._idle_w + 0.1 * power_w

    def _plan(self, policy: Policy | None, serving: Sequence[str], now_s: float) -> str | None:
        """Recall nodes as needed, and return the one to park, if any."""
        settings = self._settings
        if policy is None or not settings.enabled:
            self._recalled |= set(self.phases)
            self._all_needed_s = now_s
            return None
        # While we were frozen, or could not reach the balancer, all nodes may have been needed.
        if now_s - self._last_plan_s > 2 * self._interval_s:
            self._all_needed_s = now_s
        self._last_plan_s = now_s
        # A board that is overdue may never boot, so it is not counted on.
        returning = [node for node in self._recalled if self._age(node, now_s) < BOOT_INTERVALS]
        count = len(serving) + len(returning)
        parked = [node for node in self.phases if node not in self._recalled]
        present_w = self._power_w(policy, count, settings.headroom)
        if parked and (present_w is None or self._is_cheaper(policy, count + 1, 1.0, present_w)):
            # A node that is still running is back soonest.
            running = [node for node in parked if self.phases[node] != "off"]
            self._recalled.add((running or parked)[0])
        can_spare = (
            len(serving) > settings.min_nodes
            and not self._recalled
            and present_w is not None
            and self._is_cheaper(policy, count - 1, settings.headroom * HYSTERESIS, present_w)
        )
        if not can_spare:
            self._all_needed_s = now_s
        if now_s - self._all_needed_s < PARK_AFTER_INTERVALS * self._interval_s:
            return None
        self._all_needed_s = now_s
        return serving[-1]

    def _power_w(self, policy: Policy, count: int, headroom: float) -> float | None:
        """Return the power of all nodes while `count` serve, or None if those would not do."""
        if count < self._settings.min_nodes:
            return None
        serving_w = policy.cluster_power_w(count, headroom)
        if serving_w is None or self._settings.power_off:
            return serving_w
        parked_w = self._idle_w or ASSUMED_IDLE_POWER_SHARE * policy.idle_power_w()
        return serving_w + (len(self._nodes) - count) * parked_w

    def _is_cheaper(self, policy: Policy, count: int, headroom: float, than_w: float) -> bool:
        power_w = self._power_w(policy, count, headroom)
        return power_w is not None and power_w < (1 - MIN_SAVING_SHARE / len(self._nodes)) * than_w

    def _advance_running(self, node: str, server: ServerState, now_s: float) -> list[Verb]:
        """Advance a node that is draining, idle, stopping or returning."""
        phase = self.phases[node]
        if server.admin not in _EXPECTED_ADMIN[phase]:
            # It is back by our command, by a reload, or by the operator, who now owns its state.
            self.forget(node)
        elif node in self._recalled:
            if phase != "returning":
                self._enter(node, "returning", now_s)
            return ["ready"]
        elif server.requests:
            self.phases[node] = "stopping" if phase == "stopping" else "draining"
        elif not (self._settings.power_off and server.checked):
            # Without health checks, nothing would keep requests from a board that is still booting.
            self.phases[node] = "idle"
        elif server.admin == "drain":
            # Draining still lets sticky clients in, and maintenance does not.
            self._enter(node, "stopping", now_s)
            return ["maint"]
        else:
            self._enter(node, "off", now_s)
            return ["power-off"]
        return []

    def _advance_powered_off(
        self, node: str, server: ServerState, online: bool, now_s: float
    ) -> list[Verb]:
        """Advance a node that is off, waking or booting."""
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
            self._phase_since_s[node] = now_s - BOOT_INTERVALS * self._interval_s
            return ["wake"]
        return []

    def _age(self, node: str, now_s: float) -> float:
        """Return how many intervals ago a node entered its phase."""
        return (now_s - self._phase_since_s.setdefault(node, now_s)) / self._interval_s

    def _enter(self, node: str, phase: Phase, now_s: float) -> None:
        self.phases[node] = phase
        self._phase_since_s[node] = now_s
