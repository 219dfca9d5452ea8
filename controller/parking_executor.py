"""Carries out a service's parking: HAProxy commands and the operator's power commands.

`work` runs on the service's poller thread, and all else on the main one.
"""

import logging
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import dead_after_s
from joulepace.controller.governor.parking import Command, Parker, ParkingSettings, ServerState
from joulepace.controller.governor.policies.base import Policy
from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.sources.haproxy.servers import Servers
from joulepace.controller.store.database import Parked, Store, StoreError

log = logging.getLogger(__name__)

# How long the controller's exit waits for a wake command.
EXIT_S = 10.0
# How long it waits for a board to finish shutting down.
SHUTDOWN_S = 60.0
# The commands that take a node out, and the state that its server must still be in.
_NEEDS = {"drain": ["ready"], "maint": ["drain", "ready"], "power-off": ["maint"]}


class ParkingExecutor:
    def __init__(self, config: ServiceConfig, store: Store) -> None:
        assert config.haproxy
        self._name = config.name
        self._store = store
        # Even with parking off, what an earlier run took out is put back.
        self._settings = config.parking or ParkingSettings(enabled=False)
        left = [each for each in store.load_parked() if each.service == config.name]
        self._stored = {each.node: each.phase for each in left}
        self._server_names = {**{each.node: each.server for each in left}, **self._settings.servers}
        self.parker = Parker(self._settings, config.nodes, config.interval_s, self._stored)
        self._nodes = {*config.nodes, *self._stored}
        timeout_s = dead_after_s(config.interval_s)
        self._servers = Servers(config.haproxy.socket, config.haproxy.backend, timeout_s)
        self._problems: dict[str, str | None] = {}
        self._programs: list[tuple[Command, subprocess.Popen[bytes]]] = []
        # The two threads take turns: states are read only when every command has been tried.
        self._commands: deque[Command] = deque()
        self._states: dict[str, ServerState] | None = None
        # Nodes that turned out, just before their drain, to be no longer ours to take.
        self._spared: deque[str] = deque()
        # Whether the balancer may yet obey a command that it has not answered.
        self._is_in_doubt = False
        self._working = threading.Lock()

    @property
    def problem(self) -> str | None:
        return next(filter(None, list(self._problems.values())), None)

    def work(self) -> None:
        with self._working:
            if self._states is not None or not (self._settings.enabled or self._stored):
                return
            try:
                self._obey_all()
                states = self._read()
                # A balancer that thaws may answer this before that command, and we would forget
                # a node that is about to be drained.
                self._states, self._is_in_doubt = None if self._is_in_doubt else states, False
            except SourceError as error:
                self._problems["read"] = str(error)

    def on_sample(
        self, policy: Policy | None, online: Mapping[str, float | None], now_s: float
    ) -> None:
        if self._states is None:
            return
        while self._spared:
            self.parker.forget(self._spared.pop())
        commands = self.parker.on_sample(policy, self._states, online, now_s)
        if not self._save():
            # Without a record of it, a crash would leave the node out for good.
            commands = [each for each in commands if each.verb not in _NEEDS]
        self._commands.extend(commands)
        self._states = None

    def close(self) -> None:
        """Put back every node. What is not seen to be back stays on record for the next start."""
        with self._working:
            self._states = {}
            self._spared.extend(node for verb, node in self._commands if verb == "drain")
            self._commands.clear()
            while self._spared:
                self.parker.forget(self._spared.pop())
            if self.parker.phases:
                self._put_back()
            self._save()

    def _put_back(self) -> None:
        if wait_s := min(self.parker.shutdown_left_s(time.monotonic()), SHUTDOWN_S):
            log.info("%s: waiting %.1f s for a board to shut down, to wake it", self._name, wait_s)
            time.sleep(wait_s)
        # A board can be woken without HAProxy.
        self._commands.extend(self.parker.undo(self._read_or_nothing()))
        self._obey_all()
        for command, process in self._programs:
            try:
                process.wait(EXIT_S)
            except subprocess.TimeoutExpired:
                log.warning("%s: %s is still running for %s", self._name, *command)
        states = self._read_or_nothing()
        for node, phase in list(self.parker.phases.items()):
            if node not in states or states[node].admin != "ready":
                log.warning("%s: %s is left to the next start", self._name, node)
            elif phase in ("off", "waking", "booting"):
                self.parker.phases[node] = "booting"
            else:
                self.parker.forget(node)

    def _read_or_nothing(self) -> dict[str, ServerState]:
        try:
            return self._read()
        except SourceError:
            return {}

    def _still_holds(self, command: Command) -> bool:
        """The decision is a sample old, and the operator or a reload may have acted since."""
        if command.verb not in _NEEDS:
            return True
        states = self._read_or_nothing()
        state = states.pop(command.node, None)
        if state is None or state.admin not in _NEEDS[command.verb]:
            return False
        if command.verb == "drain":
            return any(other[:2] == ("ready", True) for other in states.values())
        return command.verb == "maint" or not state.requests

    def _save(self) -> bool:
        phases = dict(self.parker.phases)
        try:
            if phases != self._stored:
                rows = [
                    Parked(self._name, *each, self._server_of(each[0])) for each in phases.items()
                ]
                self._store.save_parked(self._name, rows)
        except StoreError as error:
            self._problems["store"] = f"parking is suspended: {error}"
            return False
        self._stored, self._problems["store"] = phases, None
        return True

    def _server_of(self, node: str) -> str:
        return self._server_names.get(node, node)

    def _read(self) -> dict[str, ServerState]:
        found = self._servers.read()
        states = {
            node: found[name] for node in self._nodes if (name := self._server_of(node)) in found
        }
        self._problems["read"] = self._advice(sorted(self._nodes - set(states)), states)
        return states

    def _advice(self, missing: Sequence[str], states: dict[str, ServerState]) -> str | None:
        if missing:
            return f"HAProxy has no server {', '.join(missing)}; see `servers` in [service.parking]"
        if self._settings.power_off and not all(each.checked for each in states.values()):
            return "a server without `check` is only idled, never powered off"
        return None

    def _obey_all(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if not self._still_holds(command):
                self._spared.extend([command.node] if command.verb == "drain" else [])
                continue
            log.info("%s: %s %s", self._name, *command)
            try:
                if command.verb in ("power-off", "wake"):
                    self._start_program(command)
                else:
                    self._servers.set(self._server_of(command.node), command.verb)
                    self._problems["command"] = None
            except (SourceError, OSError) as error:
                self._is_in_doubt = True
                self._problems["command"] = f"cannot {command.verb} {command.node}: {error}"
        for command, process in list(self._programs):
            if process.poll() is not None:
                self._programs.remove((command, process))
                failed = f"{command.verb} of {command.node} ended with status {process.returncode}"
                self._problems[command.node] = failed if process.returncode else None

    def _start_program(self, command: Command) -> None:
        program = self._settings.wake if command.verb == "wake" else self._settings.power_off
        if program is None:
            raise SourceError("`wake` is no longer configured; switch the board on by hand")
        words = [word.replace("{node}", command.node) for word in program]
        self._programs.append(
            (command, subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=2))
        )
