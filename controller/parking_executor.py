"""Carries out parking, with HAProxy's commands and the nodes' power switches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import dead_after_s
from joulepace.controller.governor.parking import (
    Command,
    Parker,
    ParkingGrant,
    ParkingSettings,
    Phase,
    ServerState,
)
from joulepace.controller.governor.power_records import PowerRecords
from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.governor.weights import Override, WeightSetter
from joulepace.controller.power.switches import PowerSwitches
from joulepace.controller.sources.haproxy.servers import Servers
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.store.records import Parked, Reweighted

log = logging.getLogger(__name__)

# When the controller stops, it waits at most this long for a board to finish shutting down.
MAX_SHUTDOWN_WAIT_S = 60.0
# The commands that take a node out of service, and the states that its server must still be in.
_REQUIRED_STATES = {"drain": ["ready"], "maint": ["drain", "ready"], "power-off": ["maint"]}


class ParkingExecutor:
    """The executor does the I/O of parking for one service.

    The `Parker` takes nodes out of service and brings them back, and the `WeightSetter` changes
    their weights. This class stores each such step before it acts on it, so that no crash leaves a
    node out for good. It then checks that the command is still safe, and sends it.

    HAProxy may be slow to answer, so two threads take turns, and `_states` says whose turn it is:

    - While it is None, `work` on the poller's thread runs the queued commands and then reads the
      servers' states into it. So the states always show the effect of every earlier command.
    - Once it is set, `carry_out` on the main thread gives the states to the parker, queues its
      commands, and resets it to None.

    Only the main thread uses the parker and the store. `close` takes the lock that `work` holds,
    and then does both parts itself.
    """

    def __init__(
        self,
        config: ServiceConfig,
        store: Store,
        records: PowerRecords,
        switches: PowerSwitches,
        has_budget: Callable[[str], bool],
    ) -> None:
        """Take up what an earlier run has left. `has_budget` says if a budget covers a node."""
        assert config.haproxy
        self._name = config.name
        self._store = store
        self._switches = switches
        self._has_budget = has_budget
        # Even with parking off, the nodes that an earlier run took out are put back.
        self._stored_parked = [row for row in store.load_parked() if row.service == config.name]
        self._stored_weights = [row for row in store.load_weights() if row.service == config.name]
        stored: list[Parked | Reweighted] = [*self._stored_parked, *self._stored_weights]
        self._server_names = {row.node: row.server for row in stored}
        phases = {row.node: row.phase for row in self._stored_parked}
        self.parker = Parker(config.interval_s, records, phases)
        self._weights = WeightSetter(
            {
                row.node: Override(row.original, row.ours, row.previous)
                for row in self._stored_weights
            }
        )
        self._settings = ParkingSettings(enabled=False)
        # A node is woken by this, if a reload has removed `wake` since it was switched off.
        self._former_wakes: dict[str, Sequence[str]] = {}
        self._nodes: set[str] = set()
        timeout_s = dead_after_s(config.interval_s)
        self._backend = config.haproxy.backend
        self._servers = Servers(config.haproxy.socket, self._backend, timeout_s)
        self._problems: dict[str, str | None] = {}
        # These servers of the backend take requests, and are no nodes of the service.
        self._foreign: list[str] = []
        self._forced: Collection[str] = ()
        self._weights_to_set: dict[str, int] = {}
        self._weights_seen: dict[str, int] = {}
        self._commands: deque[Command] = deque()
        self._states: dict[str, ServerState] | None = None
        # These nodes have been out of service since the start, and are not stored as parked.
        # It is None until the servers' states have been read once.
        self._unexplained: set[str] | None = None
        # The nodes whose drain was not sent, and which the parker must therefore forget.
        self._cancelled_drains: deque[str] = deque()
        # Whether HAProxy may yet carry out a command that it has not answered.
        self._has_unanswered_command = False
        self._work_lock = threading.Lock()

    @property
    def problem(self) -> str | None:
        """Return its standing problems in one text, if it has any."""
        # The copy is needed because the other thread may add to the dictionary.
        problems = list(self._problems.values())
        return ". Also, ".join(filter(None, problems)) or None

    @property
    def unexplained_problem(self) -> str | None:
        """Return a warning of the nodes that a run whose state file is lost may have parked.

        They are not put back, since the operator may as well have taken them out.
        """
        if not self._unexplained:
            return None
        nodes = sorted(self._unexplained)
        command = f"set server {self._backend}/{self._server_of(nodes[0])} state ready"
        return (
            f"out of service since before this start, and not on record as parked: "
            f"{', '.join(nodes)}; unless you took such a node out, switch it on and tell HAProxy "
            f"`{command}`"
        )

    @property
    def phases(self) -> Mapping[str, Phase]:
        """Return the phase of each node that is out of service, or on its way out or back."""
        return self.parker.phases

    @property
    def weights(self) -> dict[str, int]:
        """Return the weights that are ours, by node."""
        return {node: override.ours for node, override in self._weights.overrides.items()}

    @property
    def is_active(self) -> bool:
        """Return whether it parks, or still has something to put back."""
        return bool(self._settings.enabled or self._stored_parked or self._stored_weights)

    @property
    def states(self) -> Mapping[str, ServerState] | None:
        """Return each node's server as last read, if it is the main thread's turn."""
        return self._states

    def configure(self, settings: ParkingSettings | None, nodes: Collection[str]) -> None:
        """Take the service's settings and nodes, at the start and whenever those change."""
        wake = self._settings.wake
        self._former_wakes = {
            node: words for node in self.phases if (words := wake or self._former_wakes.get(node))
        }
        self._settings = settings or ParkingSettings(enabled=False)
        # What we have changed is put back under the name that it had.
        changed = {*self.phases, *self._weights.overrides}
        self._server_names = self._settings.servers | {
            node: self._server_of(node) for node in changed
        }
        self._nodes = {*nodes, *changed}

    def work(self) -> None:
        """Run the queued commands and read the servers' states, if it is this thread's turn."""
        with self._work_lock:
            if self._states is not None or not self.is_active:
                return
            try:
                self._run_commands()
                states = self._read_states()
            except SourceError as error:
                self._problems["read"] = str(error)
                return
            if self._has_unanswered_command:
                # An HAProxy that was frozen may answer this read before it runs that command, and
                # the parker would forget a node that is about to be drained. So read once more.
                self._has_unanswered_command = False
            else:
                self._states = states

    def carry_out(self, grant: ParkingGrant, online: Collection[str], now_s: float) -> None:
        """Take the next step towards what the arbiter has granted. `states` must be set."""
        states = self._states
        assert states is not None
        self._forget_cancelled_drains()
        self._track_unexplained(states)
        # A reload that takes away a node's plug switches it on, so it must not count as off.
        running = {node for node in online if self.phases.get(node) == "off"}
        if running := running.difference(grant.switchable):
            grant = grant._replace(spare=set(grant.spare) - running)
        commands = self.parker.on_sample(grant, states, online, now_s)
        weights = self._weights.on_sample(None if self._foreign else grant.shares, states)
        if not self._save(self.phases):
            # Without a record of it, a crash would leave the node out for good.
            commands = [command for command in commands if command.verb not in _REQUIRED_STATES]
            weights = self._weights.undo(states)
        self._problems["boards"] = self._boards_problem(online, now_s)
        self._problems["weights"] = self._weights_problem() if grant.shares else None
        self._forced = grant.forced
        self._queue_weights(weights, states)
        self._commands.extend(commands)
        self._states = None

    def close(self, must_stay_off: Callable[[str], bool]) -> None:
        """Put back every node. One that is not seen to be back stays stored for the next start."""
        with self._work_lock:
            # The poller's thread never gets another turn.
            self._states = {}
            self._cancelled_drains.extend(node for verb, node in self._commands if verb == "drain")
            self._commands.clear()
            self._forget_cancelled_drains()
            off = (node for node, phase in self.phases.items() if phase == "off")
            stay_off = set(filter(must_stay_off, off))
            if self.phases or self._weights.overrides:
                self._put_back(stay_off)
                self._save(self._phases_for_next_start(stay_off))
            else:
                self._save({})

    def abandon(self) -> None:
        """Send nothing more, since another executor takes over from what is stored."""
        self._commands.clear()
        self._states = {}

    def _forget_cancelled_drains(self) -> None:
        while self._cancelled_drains:
            self.parker.forget(self._cancelled_drains.pop())

    def _boards_problem(self, online: Collection[str], now_s: float) -> str | None:
        if overdue := self.parker.overdue(now_s):
            return (
                f"woken, and not back in service: {', '.join(overdue)}; other nodes stand in, and "
                "the wake-up is repeated; check the power, the agent and the health check"
            )
        if still_on := self.parker.still_on(online, now_s):
            return f"switched off, and still running: {', '.join(still_on)}; check `power_off`"
        return None

    def _weights_problem(self) -> str | None:
        if by_hand := sorted(self._weights.set_by_hand):
            return (
                f"weights are left to you, as you have set that of {', '.join(by_hand)}; "
                "to hand them back, give it its configured weight"
            )
        if self._foreign:
            return (
                f"weights are left alone, as {self._backend} has servers that are not in `nodes`: "
                f"{', '.join(self._foreign)}"
            )
        return None

    def _track_unexplained(self, states: Mapping[str, ServerState]) -> None:
        if self._unexplained is None:
            self._unexplained = self._nodes - set(self.phases) if self._settings.enabled else set()
        self._unexplained &= {node for node, state in states.items() if state.admin != "ready"}

    def _put_back(self, stay_off: Collection[str]) -> None:
        wait_s = self.parker.shutdown_left_s(time.monotonic(), stay_off)
        if wait_s := min(wait_s, MAX_SHUTDOWN_WAIT_S):
            log.info("%s: waiting %.1f s for a board to shut down, to wake it", self._name, wait_s)
            time.sleep(wait_s)
        # A board can be woken even if HAProxy does not answer.
        states = self._try_read_states()
        self._queue_weights(self._weights.undo(states), states)
        self._commands.extend(self.parker.undo(states, stay_off))
        self._run_commands()

    def _phases_for_next_start(self, stay_off: Collection[str]) -> dict[str, Phase]:
        """Return the nodes that are not yet back in service after `_put_back`."""
        states = self._try_read_states()
        # This drops the weights that are seen to be back.
        self._weights.undo(states)
        remaining: dict[str, Phase] = {}
        for node, phase in self.phases.items():
            if node in stay_off:
                log.warning("%s: %s stays off, as it could break its budget", self._name, node)
                remaining[node] = phase
            elif node not in states or states[node].admin != "ready":
                log.warning("%s: %s is left to the next start", self._name, node)
                remaining[node] = phase
            elif phase in ("off", "waking", "booting"):
                remaining[node] = "booting"
        return remaining

    def _save(self, phases: Mapping[str, Phase]) -> bool:
        """Store the phases and weights if they have changed, and return whether they are stored."""
        name, server_of = self._name, self._server_of
        parked = [Parked(name, node, phase, server_of(node)) for node, phase in phases.items()]
        overrides = self._weights.overrides.items()
        weights = [Reweighted(name, node, server_of(node), *kept) for node, kept in overrides]
        try:
            if parked != self._stored_parked:
                self._store.save_parked(name, parked)
                self._stored_parked = parked
            if weights != self._stored_weights:
                self._store.save_weights(name, weights)
                self._stored_weights = weights
        except StoreError as error:
            self._problems["store"] = f"parking is suspended: {error}"
            return False
        self._problems["store"] = None
        return True

    def _server_of(self, node: str) -> str:
        return self._server_names.get(node, node)

    def _read_states(self) -> dict[str, ServerState]:
        """Ask HAProxy for the state of each node's server. Raises `SourceError`."""
        by_server = self._servers.read()
        servers = {node: self._server_of(node) for node in self._nodes}
        states = {
            node: by_server[server] for node, server in servers.items() if server in by_server
        }
        others = ((name, by_server[name]) for name in sorted(by_server.keys() - servers.values()))
        self._foreign = [name for name, state in others if state.admin == "ready" and state.healthy]
        self._problems["read"] = self._setup_problem(sorted(servers.keys() - states), states)
        return states

    def _try_read_states(self) -> dict[str, ServerState]:
        try:
            return self._read_states()
        except SourceError:
            return {}

    def _setup_problem(self, missing: Sequence[str], states: dict[str, ServerState]) -> str | None:
        if missing:
            return f"HAProxy has no server {', '.join(missing)}; see `servers` in [service.parking]"
        if self._settings.power_off and not all(state.checked for state in states.values()):
            return "a server without `check` is only idled, never powered off"
        return None

    def _is_still_safe(self, command: Command) -> bool:
        """Check a command again, since the operator or a reload may have acted in the meantime."""
        if command.verb not in _REQUIRED_STATES:
            return True
        others = self._try_read_states()
        state = others.pop(command.node, None)
        if state is None or state.admin not in _REQUIRED_STATES[command.verb]:
            return False
        if command.verb == "drain":
            return any(other.admin == "ready" and other.healthy for other in others.values())
        return command.verb == "maint" or not state.requests or command.node in self._forced

    def _run_commands(self) -> None:
        # A node that comes back must have its weight before it gets requests.
        self._set_weights()
        while self._commands:
            command = self._commands.popleft()
            if self._is_still_safe(command):
                self._run_command(command)
            elif command.verb == "drain":
                self._cancelled_drains.append(command.node)

    def _queue_weights(self, weights: dict[str, int], states: Mapping[str, ServerState]) -> None:
        self._weights_to_set = weights
        self._weights_seen = {node: states[node].weight for node in weights}

    def _set_weights(self) -> None:
        weights, self._weights_to_set = self._weights_to_set, {}
        try:
            # The operator may have set a weight since we decided on ours.
            states = self._read_states() if weights else {}
            for node, weight in weights.items():
                if node in states and states[node].weight == self._weights_seen.get(node):
                    self._servers.set_weight(self._server_of(node), weight)
        except SourceError as error:
            self._has_unanswered_command = True
            self._problems["set weights"] = f"cannot set the weights: {error}"
        else:
            self._problems["set weights"] = None

    def _run_command(self, command: Command) -> None:
        log.info("%s: %s %s", self._name, *command)
        verb, node = command
        if verb == "power-off":
            # If the controller dies, a node that comes back by itself could break its budget.
            self._switches.switch_off(node, self._settings.power_off, not self._has_budget(node))
        elif verb == "wake":
            self._switches.switch_on(node, self._settings.wake or self._former_wakes.get(node))
        else:
            try:
                self._servers.set(self._server_of(node), verb)
                self._problems["command"] = None
            except SourceError as error:
                self._has_unanswered_command = True
                self._problems["command"] = f"cannot {verb} {node}: {error}"
