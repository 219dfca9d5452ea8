"""Carries out the sequencer's decisions for one node."""

import logging
import math
import threading
import time
from collections.abc import Sequence

from joulepace.controller.power.plug import NoAnswerError, NoTimerError, PlugError, PlugStatus
from joulepace.controller.power.plug_link import PlugLink
from joulepace.controller.power.power_command import PowerCommand
from joulepace.controller.power.sequencer import Sequencer
from joulepace.controller.power.settings import NodeSettings, PlugSettings, WakeOnLanSettings
from joulepace.controller.power.timings import Timings
from joulepace.controller.power.wake_on_lan import send_magic_packet
from joulepace.controller.power.wall_meter import PlugReading, WallMeter

log = logging.getLogger(__name__)


class NodeSwitch:
    """The switch joins one node's sequencer to its plug, its commands and its magic packet.

    `step` does all the I/O, on the event loop's thread. Any thread may call the other methods. The
    lock guards what they share, and is never held during I/O.
    """

    def __init__(self, name: str, timings: Timings, online: bool) -> None:
        self.name = name
        self._timings = timings
        self._lock = threading.Lock()
        self._sequencer = Sequencer(timings, online)
        self._meter = WallMeter(timings)
        self._plug: PlugSettings | None = None
        # Whether the plug has left the configuration, and is kept only to bring the board back.
        self._is_plug_retired = False
        # The second outlasts the first for as long as the board needs it to come back.
        self._configured_wake_on_lan: WakeOnLanSettings | None = None
        self._wake_on_lan: WakeOnLanSettings | None = None
        self._wake_words: Sequence[str] | None = None
        self._power_off: PowerCommand | None = None
        self._wake: PowerCommand | None = None
        self._is_signalling = False
        # This failure of `power_off` counts from that time on, unless the agent leaves first.
        self._doubt: tuple[str | None, float] = None, math.inf
        self._is_online = online
        self._problems: dict[str, str | None] = {}
        # Only `step` uses these.
        self._link: PlugLink | None = None
        self._failing_since_s = math.inf
        self._unmetered_since_s = math.inf
        self._retry_s = -math.inf

    @property
    def plug(self) -> PlugSettings | None:
        """Return the plug that is in use."""
        return self._plug

    @property
    def is_wake_pending(self) -> bool:
        """Return whether a wake has yet to be carried out in full."""
        with self._lock:
            return self._sequencer.is_wake_pending or self._is_signalling or bool(self._wake)

    @property
    def has_work(self) -> bool:
        """Return whether `step` needs to be called again."""
        with self._lock:
            return bool(self._plug or self._power_off or self._wake) or not self._sequencer.is_idle

    def configure(self, settings: NodeSettings, *, may_keep_plug: bool) -> None:
        """Take over new settings. A removed plug is kept, if it may be, until its board is back."""
        with self._lock:
            self._configured_wake_on_lan = settings.wake_on_lan
            is_kept = settings.wake_on_lan is None and self._sequencer.is_away
            if settings.wake_on_lan != self._wake_on_lan and not is_kept:
                self._wake_on_lan, self._problems["packet"] = settings.wake_on_lan, None
            is_needed = self._sequencer.is_held_off or self._sequencer.is_wake_pending
            self._is_plug_retired = settings.plug is None and may_keep_plug and is_needed
            if not self._is_plug_retired:
                self._set_plug(settings.plug)
            elif self._sequencer.returns_by_itself:
                self._sequencer.want_on(self._has_signals(), time.monotonic())

    def set_online(self, online: bool) -> None:
        """Note that the node's agent has joined or left."""
        with self._lock:
            self._sequencer.set_online(online, time.monotonic())
            self._is_online = online
            if not online:
                self._doubt = None, math.inf
                return
            self._problems.update(wake=None, packet=None)
            if not self._sequencer.is_away:
                self._wake_on_lan = self._configured_wake_on_lan

    def switch_off(self, words: Sequence[str] | None, returns_by_itself: bool) -> None:
        """Ask for the node to be off."""
        with self._lock:
            is_due = self._sequencer.want_off(bool(words), returns_by_itself, time.monotonic())
            if words and is_due and not self._power_off:
                self._power_off = self._command("power_off", words)
            if not (words or self._plug):
                self._problems["power_off"] = "it is left on; give it a `power_off` command"

    def keep_off(self, returns_by_itself: bool) -> None:
        """Choose anew whether the plug of a node that is off has a timer."""
        with self._lock:
            self._sequencer.keep_off(returns_by_itself)

    def switch_on(self, words: Sequence[str] | None) -> None:
        """Ask for the node to be on."""
        with self._lock:
            self._wake_words = words
            self._sequencer.want_on(self._has_signals(), time.monotonic())
            self._problems["power_off"], self._doubt = None, (None, math.inf)
            if not (self._has_signals() or self._plug):
                self._problems["wake"] = (
                    "it has no plug, `wake_on_lan` or `wake` command; switch it on by hand"
                )

    def reading(self) -> PlugReading | None:
        """Return the latest reading, if it is valid and fresh."""
        with self._lock:
            return self._meter.reading(time.monotonic())

    def problem(self) -> str | None:
        """Return all standing problems in one text."""
        with self._lock:
            found = [self._problems[topic] for topic in sorted(self._problems)]
            now_s = time.monotonic()
            failure, counts_from_s = self._doubt
            found += [failure if now_s >= counts_from_s else None, self._sequencer.problem(now_s)]
        return "; also, ".join(filter(None, found)) or None

    async def step(self) -> None:
        """Read the plug, and do whatever is due."""
        try:
            await self._serve_plug()
            self._advance_commands()
            await self._signal()
            problem = None
        except Exception as error:
            # A fault of ours must not end the care for this node in silence.
            problem = f"switching fails with {type(error).__name__}; please report this bug"
            if problem != self._problems.get("bug"):
                log.exception("%s: %s", self.name, problem)
        with self._lock:
            self._problems["bug"] = problem
            if self._is_plug_retired and not (
                self._sequencer.is_held_off or self._sequencer.is_wake_pending
            ):
                self._set_plug(None)

    def _set_plug(self, plug: PlugSettings | None) -> None:
        if plug != self._plug:
            self._plug = plug
            self._sequencer.set_plug(plug)
            self._meter.forget_plug()
            self._problems.update(plug=None, meter=None)

    def _has_signals(self) -> bool:
        return bool(self._wake_words or self._wake_on_lan)

    def _command(self, key: str, words: Sequence[str]) -> PowerCommand:
        return PowerCommand(key, words, self.name, self._timings.command_timeout_s)

    def _advance_commands(self) -> None:
        now_s = time.monotonic()
        with self._lock:
            is_new = self._power_off and not self._power_off.has_started
            if is_new and not self._sequencer.confirm_power_off():
                self._power_off = None
        if (command := self._power_off) and command.advance(now_s):
            with self._lock:
                self._on_power_off_ended(command, now_s)
        if (command := self._wake) and command.advance(now_s):
            with self._lock:
                self._wake, self._problems["wake"] = None, command.failure

    def _on_power_off_ended(self, command: PowerCommand, now_s: float) -> None:
        self._power_off = None
        is_in_doubt = command.may_have_worked
        self._problems["power_off"] = None if is_in_doubt else command.failure
        if is_in_doubt and self._is_online:
            self._doubt = command.failure, now_s + self._timings.leave_s
        self._sequencer.on_power_off_ended(command.failure is None, now_s, is_in_doubt)

    async def _signal(self) -> None:
        with self._lock:
            sends_packet, runs_command = self._sequencer.take_signals(time.monotonic())
            if runs_command and self._wake_words and not self._wake:
                self._wake = self._command("wake", self._wake_words)
            settings = self._wake_on_lan if sends_packet else None
            self._is_signalling = settings is not None
        if runs_command:
            self._advance_commands()
        if settings is None:
            return
        problem = None
        try:
            await send_magic_packet(settings)
        except OSError as error:
            problem = (
                f"the magic packet cannot be sent to {settings.destination}: {error.strerror}; "
                "set `address` to the broadcast address of the node's network"
            )
        finally:
            with self._lock:
                self._is_signalling, self._problems["packet"] = False, problem

    async def _serve_plug(self) -> None:
        plug = self._plug
        if plug is None:
            return
        if self._link is None or self._link.settings != plug:
            self._link = PlugLink(plug, self._timings.request_timeout_s)
            self._failing_since_s = self._unmetered_since_s = math.inf
            self._retry_s = -math.inf
        if time.monotonic() < self._retry_s:
            return
        try:
            await self._read_and_switch(self._link)
        except PlugError as error:
            self._on_failure(plug, error)
        else:
            self._failing_since_s = math.inf
            with self._lock:
                self._problems["plug"] = None

    async def _read_and_switch(self, link: PlugLink) -> None:
        status = await link.read()
        with self._lock:
            # A reload may have replaced the plug during the request.
            if link.settings != self._plug:
                return
            now_s = time.monotonic()
            self._meter.add(status, now_s)
            self._check_meter(link.settings, status, now_s)
            switch = self._sequencer.on_status(status, now_s)
        if switch is None:
            return
        await link.switch(switch)
        if switch.on != status.is_on:
            log.info("%s: its plug is switched %s", self.name, "on" if switch.on else "off")
        with self._lock:
            if self._plug and link.settings.outlet == self._plug.outlet:
                self._sequencer.on_switched(switch, time.monotonic())

    def _check_meter(self, plug: PlugSettings, status: PlugStatus, now_s: float) -> None:
        is_missing = plug.meter and status.power_w is None
        self._unmetered_since_s = min(self._unmetered_since_s, now_s) if is_missing else math.inf
        self._problems["meter"] = (
            f"the plug at {plug.origin} gives no watts for this outlet alone; set meter = false"
            if now_s - self._unmetered_since_s >= self._timings.stale_s
            else None
        )

    def _on_failure(self, plug: PlugSettings, error: PlugError) -> None:
        now_s = time.monotonic()
        self._failing_since_s = min(self._failing_since_s, now_s)
        is_refusal = not isinstance(error, NoAnswerError)
        if is_refusal and not isinstance(error, NoTimerError):
            self._retry_s = now_s + self._timings.refused_retry_s
        # A plug on Wi-Fi misses a request now and then, which is not worth a line in the log.
        is_lost = is_refusal or now_s - self._failing_since_s >= self._timings.stale_s
        with self._lock:
            if plug == self._plug:
                self._sequencer.on_plug_failed(is_lost)
                if is_lost:
                    self._problems["plug"] = f"the plug at {plug.origin} {error}"
