"""The controller's one way to switch nodes off and on, and to read their wall meters."""

import logging
import threading
import time
from collections.abc import Sequence

from joulepace.controller.power.node_switch import NodeSwitch
from joulepace.controller.power.settings import NodeSettings
from joulepace.controller.power.step_loop import StepLoop
from joulepace.controller.power.timings import Timings
from joulepace.controller.power.wall_meter import PlugReading

log = logging.getLogger(__name__)

_CLOSE_POLL_S = 0.02
# The thread only has to cancel its requests, unless it is stuck in looking up a name.
_THREAD_END_S = 1.0


class PowerSwitches:
    """These are the switches of all nodes. Any thread may call a method, and only `close` blocks.

    A node needs no `[[node]]` table to be switched by commands alone.
    """

    def __init__(self, timings: Timings | None = None) -> None:
        self._timings = timings or Timings()
        self._lock = threading.Lock()
        self._switches: dict[str, NodeSwitch] = {}
        self._online: set[str] = set()
        # The thread starts with the first work, so that most controllers never have it.
        self._loop: StepLoop | None = None
        self._is_closed = False

    def configure(self, nodes: Sequence[NodeSettings]) -> None:
        """Take over the `[[node]]` tables. What is under way for a node goes on."""
        by_name = {node.name: node for node in nodes}
        outlets = {node.plug.outlet for node in nodes if node.plug}
        with self._lock:
            for name in by_name.keys() | self._switches.keys():
                switch = self._switch_of(name)
                is_free = switch.plug is not None and switch.plug.outlet not in outlets
                switch.configure(by_name.get(name) or NodeSettings(name), may_keep_plug=is_free)
                self._step_soon(switch)

    def switch_off(self, node: str, command: Sequence[str] | None, returns_by_itself: bool) -> None:
        """Run the node's `power_off` command, and cut its plug once the board has halted.

        If it `returns_by_itself`, the plug's own timer switches it on once we stop renewing that.
        For a node that is halting or cut already, a further call changes only this choice.
        """
        with self._lock:
            switch = self._switch_of(node)
            switch.switch_off(command, returns_by_itself)
            self._step_soon(switch)

    def keep_off(self, node: str, returns_by_itself: bool) -> None:
        """Choose anew whether a node that is off returns by itself. This switches nothing off."""
        if switch := self._switches.get(node):
            switch.keep_off(returns_by_itself)

    def switch_on(self, node: str, command: Sequence[str] | None) -> None:
        """Give the node power, then send its magic packet and run its `wake` command.

        A board that we have halted gets a power cycle once its shutdown is over. The call may be
        repeated, and does not cut a board that is running or booting.
        """
        with self._lock:
            switch = self._switch_of(node)
            switch.switch_on(command)
            self._step_soon(switch)

    def set_online(self, node: str, online: bool) -> None:
        """Note that a node's agent has joined or left."""
        with self._lock:
            (self._online.add if online else self._online.discard)(node)
            if switch := self._switches.get(node):
                switch.set_online(online)

    def has_meter(self, node: str) -> bool:
        """Return whether a node's plug is configured as its meter."""
        switch = self._switches.get(node)
        plug = switch.plug if switch else None
        return plug is not None and plug.meter

    def reading(self, node: str) -> PlugReading | None:
        """Return what a node draws at the wall, if there is a fresh and valid reading."""
        switch = self._switches.get(node)
        return switch.reading() if switch else None

    def problems(self) -> dict[str, str]:
        """Return the standing problems by node. A text stays the same while its cause does."""
        return {switch.name: text for switch in self._all() if (text := switch.problem())}

    def close(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for pending wakes, and stop. Commands are left to run on."""
        deadline_s = time.monotonic() + timeout_s
        while self._waking() and not self._is_closed and time.monotonic() < deadline_s:
            time.sleep(_CLOSE_POLL_S)
        with self._lock:
            loop, self._loop, self._is_closed = self._loop, None, True
        if loop:
            for node in self._waking():
                log.warning("%s: its wake is not finished; check that it comes up", node)
            loop.close(_THREAD_END_S)

    def _all(self) -> list[NodeSwitch]:
        with self._lock:
            return list(self._switches.values())

    def _waking(self) -> list[str]:
        return [switch.name for switch in self._all() if switch.is_wake_pending]

    def _switch_of(self, node: str) -> NodeSwitch:
        if node not in self._switches:
            self._switches[node] = NodeSwitch(node, self._timings, node in self._online)
        return self._switches[node]

    def _step_soon(self, switch: NodeSwitch) -> None:
        if switch.has_work and not self._is_closed:
            self._loop = self._loop or StepLoop(self._timings.poll_s)
            self._loop.step_soon(switch)
