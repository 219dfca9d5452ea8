"""Carries out a service's parking: HAProxy commands and the operator's power commands.

`work` runs on the service's poller thread, and all else on the main one.
"""

import logging
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import dead_after_s
from joulepace.controller.governor.haproxy.servers import Servers
from joulepace.controller.governor.parking import Command, Parker, ParkingSettings, ServerState
from joulepace.controller.governor.policy import Policy
from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.store import Store, StoreError

log = logging.getLogger(__name__)

# How long the controller's exit waits for a wake command.
EXIT_S = 10.0


class Attendant:
    def __init__(self, config: ServiceConfig, store: Store) -> None:
        assert config.haproxy
        self._name = config.name
        self._store = store
        # Even with parking off, what an earlier run took out is put back.
        self._settings = config.parking or ParkingSettings(enabled=False)
        self._stored = store.load_parked(config.name)
        self.parker = Parker(self._settings, config.nodes, config.interval_s, self._stored)
        self._nodes = {*config.nodes, *self._stored}
        timeout_s = dead_after_s(config.interval_s)
        self._servers = Servers(config.haproxy.socket, config.haproxy.backend, timeout_s)
        self._problems: dict[str, str | None] = {}
        self._programs: list[tuple[Command, subprocess.Popen[bytes]]] = []
        # The two threads take turns: states are read only when every command has been tried.
        self._commands: deque[Command] = deque()
        self._states: dict[str, ServerState] | None = None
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
                self._states = self._read()
            except SourceError as error:
                self._problems["read"] = str(error)

    def on_sample(
        self, policy: Policy | None, online: Mapping[str, float | None], now_s: float
    ) -> None:
        if self._states is None:
            return
        commands = self.parker.on_sample(policy, self._states, online, now_s)
        if not self._save():
            # Without a record of it, a crash would leave the node out for good.
            commands = [
                each for each in commands if each.verb not in ("drain", "maint", "power-off")
            ]
        self._commands.extend(commands)
        self._states = None

    def close(self) -> None:
        """Put back every node. The record stays, so that the next start makes sure of it."""
        with self._working:
            self._states = {}
            if not self.parker.phases:
                return
            try:
                self._obey_all()
                self._commands.extend(self.parker.undo(self._read()))
                self._obey_all()
            except SourceError as error:
                log.error("%s: parked nodes return at the next start: %s", self._name, error)
                return
        for command, process in self._programs:
            try:
                process.wait(EXIT_S)
            except subprocess.TimeoutExpired:
                log.warning("%s: %s is still running for %s", self._name, *command)
        if not self._problems.get("command"):
            # An operator may drain one of these before the next start, and it is then theirs.
            phases = self.parker.phases
            self.parker.phases = {
                node: "booting" for node in phases if phases[node] in ("off", "booting")
            }
            self._save()

    def _save(self) -> bool:
        phases = dict(self.parker.phases)
        try:
            if phases != self._stored:
                self._store.save_parked(self._name, phases)
        except StoreError as error:
            self._problems["store"] = f"parking is suspended: {error}"
            return False
        self._stored, self._problems["store"] = phases, None
        return True

    def _server_of(self, node: str) -> str:
        return self._settings.servers.get(node, node)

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
            log.info("%s: %s %s", self._name, *command)
            try:
                if command.verb in ("power-off", "wake"):
                    self._start_program(command)
                else:
                    self._servers.set(self._server_of(command.node), command.verb)
                    self._problems["command"] = None
            except (SourceError, OSError) as error:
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
