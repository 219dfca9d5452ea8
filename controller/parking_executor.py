"""Carries out parking, with HAProxy's commands and the operator's power commands."""

import logging
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import dead_after_s
from joulepace.controller.governor.parking import (
    Command,
    Parker,
    ParkingSettings,
    Phase,
    ServerState,
)
from joulepace.controller.governor.policies.base import Policy
from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.sources.haproxy.servers import Servers
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.store.records import Parked

log = logging.getLogger(__name__)

# When the controller stops, it waits this long for a wake command to end,
PROGRAM_TIMEOUT_S = 10.0
# and at most this long for a board to finish shutting down.
MAX_SHUTDOWN_WAIT_S = 60.0
# The commands that take a node out of service, and the states that its server must still be in.
_REQUIRED_STATES = {"drain": ["ready"], "maint": ["drain", "ready"], "power-off": ["maint"]}


class ParkingExecutor:
    """The executor does the I/O of parking for one service.

    The `Parker` decides which nodes to take out of service and which to bring back. This class
    stores each decision before it acts on it, so that no crash leaves a node out for good. It then
    checks that the command is still safe, and sends it.

    HAProxy may be slow to answer, so two threads take turns, and `_states` says whose turn it is:

    - While it is None, `work` on the poller's thread runs the queued commands and then reads the
      servers' states into it. So the states always show the effect of every earlier command.
    - Once it is set, `on_sample` on the main thread gives the states to the parker, queues its
      commands, and resets it to None.

    Only the main thread uses the parker and the store. `close` takes the lock that `work` holds,
    and then does both parts itself.
    """

    def __init__(self, config: ServiceConfig, store: Store) -> None:
        assert config.haproxy
        self._name = config.name
        self._store = store
        # Even with parking off, the nodes that an earlier run took out are put back.
        self._settings = config.parking or ParkingSettings(enabled=False)
        left_parked = [row for row in store.load_parked() if row.service == config.name]
        self._stored_phases = {row.node: row.phase for row in left_parked}
        self._server_names = {row.node: row.server for row in left_parked} | self._settings.servers
        self._parker = Parker(self._settings, config.nodes, config.interval_s, self._stored_phases)
        self._nodes = {*config.nodes, *self._stored_phases}
        timeout_s = dead_after_s(config.interval_s)
        self._backend = config.haproxy.backend
        self._servers = Servers(config.haproxy.socket, self._backend, timeout_s)
        self._problems: dict[str, str | None] = {}
        # The power commands that are still running.
        self._programs: list[tuple[Command, subprocess.Popen[bytes]]] = []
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
        """Return the first of its standing problems, if it has any."""
        # The copy is needed because the other thread may add to the dictionary.
        problems = list(self._problems.values())
        return next((problem for problem in problems if problem), None)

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
        return self._parker.phases

    def is_parked(self, node: str) -> bool:
        """Return whether a node gets no requests, so that it may run at its slowest."""
        return self._parker.is_parked(node)

    def work(self) -> None:
        """Run the queued commands and read the servers' states, if it is this thread's turn."""
        with self._work_lock:
            if self._states is not None or not (self._settings.enabled or self._stored_phases):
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

    def on_sample(
        self, policy: Policy | None, powers_w: Mapping[str, float | None], now_s: float
    ) -> None:
        """Let the parker decide, if it is this thread's turn. `powers_w` has each online node."""
        if self._states is None:
            return
        self._forget_cancelled_drains()
        self._track_unexplained(self._states)
        commands = self._parker.on_sample(policy, self._states, powers_w, now_s)
        if not self._save(self.phases):
            # Without a record of it, a crash would leave the node out for good.
            commands = [command for command in commands if command.verb not in _REQUIRED_STATES]
        self._commands.extend(commands)
        self._states = None

    def close(self) -> None:
        """Put back every node. One that is not seen to be back stays stored for the next start."""
        with self._work_lock:
            # The poller's thread never gets another turn.
            self._states = {}
            self._cancelled_drains.extend(node for verb, node in self._commands if verb == "drain")
            self._commands.clear()
            self._forget_cancelled_drains()
            if self.phases:
                self._put_back()
                self._save(self._phases_for_next_start())
            else:
                self._save({})

    def _forget_cancelled_drains(self) -> None:
        while self._cancelled_drains:
            self._parker.forget(self._cancelled_drains.pop())

    def _track_unexplained(self, states: Mapping[str, ServerState]) -> None:
        if self._unexplained is None:
            self._unexplained = self._nodes - set(self.phases) if self._settings.enabled else set()
        self._unexplained &= {node for node, state in states.items() if state.admin != "ready"}

    def _put_back(self) -> None:
        if wait_s := min(self._parker.shutdown_left_s(time.monotonic()), MAX_SHUTDOWN_WAIT_S):
            log.info("%s: waiting %.1f s for a board to shut down, to wake it", self._name, wait_s)
            time.sleep(wait_s)
        # A board can be woken even if HAProxy does not answer.
        self._commands.extend(self._parker.undo(self._try_read_states()))
        self._run_commands()
        for command, process in self._programs:
            try:
                process.wait(PROGRAM_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                log.warning("%s: %s is still running for %s", self._name, *command)

    def _phases_for_next_start(self) -> dict[str, Phase]:
        """Return the nodes that are not yet back in service after `_put_back`."""
        states = self._try_read_states()
        remaining: dict[str, Phase] = {}
        for node, phase in self.phases.items():
            if node not in states or states[node].admin != "ready":
                log.warning("%s: %s is left to the next start", self._name, node)
                remaining[node] = phase
            elif phase in ("off", "waking", "booting"):
                remaining[node] = "booting"
        return remaining

    def _save(self, phases: Mapping[str, Phase]) -> bool:
        """Store the phases if they have changed, and return whether the store has them."""
        try:
            if phases != self._stored_phases:
                rows = [
                    Parked(self._name, node, phase, self._server_of(node))
                    for node, phase in phases.items()
                ]
                self._store.save_parked(self._name, rows)
        except StoreError as error:
            self._problems["store"] = f"parking is suspended: {error}"
            return False
        self._stored_phases = dict(phases)
        self._problems["store"] = None
        return True

    def _server_of(self, node: str) -> str:
        return self._server_names.get(node, node)

    def _read_states(self) -> dict[str, ServerState]:
        """Ask HAProxy for the state of each node's server. Raises `SourceError`."""
        by_server = self._servers.read()
        states = {
            node: by_server[self._server_of(node)]
            for node in self._nodes
            if self._server_of(node) in by_server
        }
        self._problems["read"] = self._setup_problem(sorted(self._nodes - set(states)), states)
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
        return command.verb == "maint" or not state.requests

    def _run_commands(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if self._is_still_safe(command):
                self._run_command(command)
            elif command.verb == "drain":
                self._cancelled_drains.append(command.node)
        self._reap_programs()

    def _run_command(self, command: Command) -> None:
        log.info("%s: %s %s", self._name, *command)
        try:
            if command.verb in ("power-off", "wake"):
                self._start_program(command)
            else:
                self._servers.set(self._server_of(command.node), command.verb)
                self._problems["command"] = None
        except (SourceError, OSError) as error:
            self._has_unanswered_command = True
            self._problems["command"] = f"cannot {command.verb} {command.node}: {error}"

    def _start_program(self, command: Command) -> None:
        program = self._settings.wake if command.verb == "wake" else self._settings.power_off
        if program is None:
            raise SourceError("`wake` is no longer configured; switch the board on by hand")
        words = [word.replace("{node}", command.node) for word in program]
        # The program's output goes to standard error, where the controller's log is.
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=2)
        self._programs.append((command, process))

    def _reap_programs(self) -> None:
        for command, process in list(self._programs):
            if process.poll() is not None:
                self._programs.remove((command, process))
                failure = f"{command.verb} of {command.node} ended with status {process.returncode}"
                self._problems[command.node] = failure if process.returncode else None
