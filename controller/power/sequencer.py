"""Decides when one node's plug is switched, and when its wake signals go out. It does no I/O."""

import math
from typing import Literal, NamedTuple

from joulepace.controller.power.plug import PlugStatus
from joulepace.controller.power.settings import PlugSettings
from joulepace.controller.power.timings import Timings

# `Sequencer` explains each of these.
Board = Literal["unknown", "running", "halting", "cut", "booting"]

# A small board runs on less than a large one draws when halted, so its watts must also have fallen.
HALTED_SHARE = 0.7


class Switch(NamedTuple):
    """This is one thing to tell the plug."""

    on: bool
    # After this long, the plug is to switch on by itself.
    flip_back_s: float | None = None
    is_power_cycle: bool = False


class Sequencer:
    """The sequencer must never cut a board that may be running, nor leave a halted one powered.

    It keeps what is wanted apart from what it knows of the board:

        Board     When                                             Next
        (any)     it is to be off                                  halting
        halting   it has halted, or `hard_off` allows; we cut it   cut
        halting   a wake comes before it was told or cut           running
        halting   its command fails, or its agent stays            unknown
        halting   its command is in doubt, and its watts stay up   unknown
        cut       the plug is on, by us, by its timer or by hand   booting
        unknown   it is overdue and looks halted; we cut it        cut
        (others)  its agent joins                                  running

    A later wake lets the board halt and be cut, since only the return of power starts it.
    A board is "unknown" at first, as an earlier controller may have halted it.
    """

    def __init__(self, timings: Timings, online: bool) -> None:
        self._timings = timings
        self._plug: PlugSettings | None = None
        self._board: Board = "running" if online else "unknown"
        self._online = online
        self._online_changed_s = -math.inf
        self._wanted: Literal["off", "on"] | None = None
        self._wanted_s = -math.inf
        self._returns_by_itself = True
        self._problem: str | None = None
        # This is when the power_off command succeeded or may have, and None until then.
        self._told_to_halt_s: float | None = None
        self._is_command_in_doubt = False
        self._may_cut_at_once = False
        self._is_seen_halted = False
        self._running_w: float | None = None
        # The plug's state is None while it is in doubt.
        self._status: PlugStatus | None = None
        self._is_plug_lost = False
        self._low_since_s = math.inf
        self._cut_s = -math.inf
        # These hold the last cut that was sent and the last that was confirmed, with their times.
        self._sent: tuple[Switch, float] | None = None
        self._confirmed: tuple[Switch, float] | None = None
        self._is_power_due = False
        self._are_signals_due = False
        self._has_signals = False
        self._packet_due_s = math.inf

    @property
    def is_held_off(self) -> bool:
        """Return whether the board needs its plug to come back."""
        return self._board in ("halting", "cut")

    @property
    def is_away(self) -> bool:
        """Return whether the node is to be off, or has not yet joined after a wake."""
        return self._wanted == "off" or (self._wanted == "on" and not self._online)

    @property
    def is_wake_pending(self) -> bool:
        """Return whether a wake still needs the plug to be switched, or its signals to be sent."""
        return self._is_power_due or self._are_signals_due

    @property
    def is_idle(self) -> bool:
        """Return whether nothing will become due by the passing of time, other than a plug's."""
        return not self._are_signals_due and self._packet_due_s == math.inf

    @property
    def returns_by_itself(self) -> bool:
        """Return what the last `want_off` or `keep_off` was told."""
        return self._returns_by_itself

    def problem(self, now_s: float) -> str | None:
        """Return why the node is not as it is wanted, if time alone will not mend that."""
        if self._plug is None:
            return None
        if self._board == "cut" and self._online and now_s - self._cut_s > self._timings.leave_s:
            return "its agent is online while its plug is off; check `url` and `channel`"
        if self._is_overdue(now_s) and self._status and self._status.is_on:
            return "its plug is on, but its agent has not joined; check the board, or replug it"
        return self._problem

    def set_plug(self, plug: PlugSettings | None) -> None:
        """Take over a plug's settings. What was seen of another outlet is forgotten."""
        if (plug and plug.outlet) != (self._plug and self._plug.outlet):
            self._status = self._sent = self._confirmed = None
            self._low_since_s = math.inf
            self._is_power_due = self._is_power_due and plug is not None
            if self.is_held_off:
                self._board = "unknown"
        self._plug = plug

    def set_online(self, online: bool, now_s: float) -> None:
        """Note that the node's agent has joined or left."""
        if online == self._online:
            return
        if self._board == "halting":
            self._check_halting(now_s)
        self._online, self._online_changed_s = online, now_s
        self._is_seen_halted = False
        if online and not self.is_held_off:
            self._sent = None
            self._board, self._problem = "running", None
            self._packet_due_s = math.inf

    def want_off(self, has_command: bool, returns_by_itself: bool, now_s: float) -> bool:
        """Ask for the node to be off, and return whether its power_off command is to be run."""
        self._wanted, self._wanted_s = "off", now_s
        self._returns_by_itself = returns_by_itself
        self._is_power_due = self._are_signals_due = False
        self._packet_due_s = math.inf
        if self._plug is None:
            return has_command
        if self.is_held_off:
            return False
        if not (has_command or self._plug.hard_off):
            self._problem = "it is left on; give it a `power_off` command, or its plug `hard_off`"
            return False
        self._board, self._problem = "halting", None
        self._told_to_halt_s = self._sent = self._confirmed = None
        self._may_cut_at_once, self._is_seen_halted = not has_command, False
        self._running_w = self._status.power_w if self._status else None
        return has_command

    def keep_off(self, returns_by_itself: bool) -> None:
        """Choose anew for a node that is to be off, or that an earlier controller has cut."""
        if self._wanted is None and self._status and not self._status.is_on:
            self._wanted = "off"
        if self._wanted == "off":
            self._returns_by_itself = returns_by_itself

    def want_on(self, has_signals: bool, now_s: float) -> None:
        """Ask for the node to be on. Its signals are the magic packet and the wake command."""
        if self._wanted != "on":
            self._wanted, self._wanted_s, self._problem = "on", now_s, None
        self._is_power_due = self._plug is not None
        self._are_signals_due = self._has_signals = has_signals

    def confirm_power_off(self) -> bool:
        """Return whether the power_off command, which is about to start, is still to be run.

        It is not if a wake has overtaken it, or if the plug has turned out to be off.
        """
        if self._wanted == "on" and self._board == "halting":
            self._board = "running" if self._online else "unknown"
        return self._wanted == "off" and self._board != "cut"

    def on_power_off_ended(self, succeeded: bool, now_s: float, is_in_doubt: bool = False) -> None:
        """Note the end of the power_off command. After one in doubt, only watts prove a halt."""
        if self._board != "halting":
            return
        if succeeded or is_in_doubt:
            self._told_to_halt_s, self._is_command_in_doubt = now_s, is_in_doubt
        else:
            self._give_up_halting()

    def on_status(self, status: PlugStatus, now_s: float) -> Switch | None:
        """Take in the plug's state, and return what to tell it.

        The plug is only ever switched right after it was read, so that a renewal of its timer
        cannot cut a board that someone has switched on.
        """
        assert self._plug
        self._status, self._is_plug_lost = status, False
        is_low = status.power_w is not None and status.power_w <= self._plug.halted_w
        self._low_since_s = min(self._low_since_s, now_s) if is_low and status.is_on else math.inf
        switch = self._while_on(now_s) if status.is_on else self._while_off(now_s)
        if switch and not switch.on:
            self._sent = switch, now_s
        return switch

    def on_switched(self, switch: Switch, now_s: float) -> None:
        """Note that the plug has confirmed a switch."""
        self._status = None
        if switch.on:
            self._on_power_back(now_s)
        else:
            # A wake that came while the cut was on its way must still switch the plug on.
            self._is_power_due = self._wanted == "on"
            self._on_power_gone(now_s)
            self._confirmed = switch, now_s

    def on_plug_failed(self, is_lost: bool) -> None:
        """Note that a request has failed. The plug `is_lost` if that is more than a hiccup."""
        self._status, self._is_plug_lost = None, is_lost
        self._low_since_s = math.inf

    def take_signals(self, now_s: float) -> tuple[bool, bool]:
        """Return whether to send the magic packet now, and whether to run the wake command."""
        if self._are_signals_due and self._may_signal(now_s):
            self._are_signals_due = False
            self._packet_due_s = now_s + self._timings.packet_repeat_s
            if self._board == "halting":
                # The signals may start the board, so it must no longer be cut as a halted one.
                self._board, self._wanted_s = "unknown", now_s
            return True, True
        if now_s < self._packet_due_s:
            return False, False
        # A board that was still shutting down at the wake needs a packet once it has halted.
        is_last = now_s - self._wanted_s > self._timings.boot_s
        self._packet_due_s = math.inf if is_last else now_s + self._timings.packet_repeat_s
        return not self._online, False

    def _may_signal(self, now_s: float) -> bool:
        """Hold the signals until the board has power, unless its plug cannot be reached."""
        if not self._is_power_due:
            return True
        return self._is_plug_lost and (self._board != "halting" or self._has_halted(now_s))

    def _while_on(self, now_s: float) -> Switch | None:
        if self._board == "cut" or self._may_have_flipped_back(now_s):
            self._on_power_back(now_s)
        if self._board == "halting":
            self._check_halting(now_s)
        if self._board == "halting":
            if self._running_w is None and self._online and self._status:
                self._running_w = self._status.power_w
            # This is kept, so that a cut that fails need not wait for the watts to settle again.
            self._is_seen_halted = self._has_halted(now_s)
            if not self._is_seen_halted and self._quiet_s(now_s) >= self._timings.halt_grace_s:
                self._problem = (
                    "it is left on, as `power_off` lost its connection and the plug's watts show "
                    "no halt; check `halted_w`, or use a command that returns first"
                )
                self._give_up_halting()
            return self._cut() if self._may_cut_at_once or self._is_seen_halted else None
        if self._board == "unknown" and self._is_overdue(now_s) and self._looks_halted(now_s):
            self._is_power_due = True
            return self._cut()
        self._is_power_due = False
        return None

    def _while_off(self, now_s: float) -> Switch | None:
        if self._board == "halting" or self._is_power_due or self._wanted == "off":
            self._on_power_gone(now_s)
        if self._is_power_due:
            return Switch(on=True) if now_s - self._cut_s >= self._timings.min_off_s else None
        if self._wanted != "off":
            return None
        cut = self._cut()
        if self._confirmed is None or self._confirmed[0] != cut:
            return cut
        is_due = cut.flip_back_s and now_s - self._confirmed[1] >= cut.flip_back_s / 4
        return cut if is_due else None

    def _cut(self) -> Switch:
        is_power_cycle = self._wanted == "on"
        has_timer = is_power_cycle or self._returns_by_itself
        return Switch(False, self._timings.flip_back_s if has_timer else None, is_power_cycle)

    def _on_power_gone(self, now_s: float) -> None:
        if self._board != "cut":
            self._board, self._cut_s, self._problem = "cut", now_s, None

    def _on_power_back(self, now_s: float) -> None:
        self._board = "booting"
        self._sent = self._confirmed = None
        if self._wanted == "on":
            self._wanted_s = now_s
            self._is_power_due = False
            self._are_signals_due = self._has_signals
        else:
            self._wanted = None
            self._problem = "its plug came on while it was to be off, and is left on"

    def _may_have_flipped_back(self, now_s: float) -> bool:
        """Return whether a cut whose answer was lost may have come and gone since."""
        if self._sent is None or self._sent[0].flip_back_s is None:
            return False
        return now_s - self._sent[1] >= self._sent[0].flip_back_s

    def _check_halting(self, now_s: float) -> None:
        if self._may_cut_at_once:
            if self._wanted == "on":
                self._board = "running" if self._online else "unknown"
            return
        told_s = self._told_to_halt_s
        if self._online and told_s is not None and now_s - told_s > self._timings.leave_s:
            # Waiting on would let a later break in the network pass for a halt.
            if self._wanted == "off":
                self._problem = "its agent is still online after `power_off`; check that command"
            self._give_up_halting()

    def _give_up_halting(self) -> None:
        if self._plug and self._plug.hard_off and self._wanted == "off":
            self._may_cut_at_once = True
        else:
            self._board = "unknown"

    def _has_halted(self, now_s: float) -> bool:
        if self._online or self._told_to_halt_s is None:
            return False
        if self._is_seen_halted:
            return True
        quiet_s = self._quiet_s(now_s)
        power_w = self._status.power_w if self._status else None
        has_fallen = power_w is not None and power_w < HALTED_SHARE * (self._running_w or 0)
        has_settled = min(quiet_s, now_s - self._low_since_s) >= self._timings.settle_s
        is_grace_over = quiet_s >= self._timings.halt_grace_s and not self._is_command_in_doubt
        return (has_fallen and has_settled) or is_grace_over

    def _quiet_s(self, now_s: float) -> float:
        """Return for how long the board has been both told to halt and offline."""
        if self._online or self._told_to_halt_s is None:
            return -math.inf
        return now_s - max(self._told_to_halt_s, self._online_changed_s)

    def _is_overdue(self, now_s: float) -> bool:
        if self._wanted != "on" or self._online or self._board not in ("unknown", "booting"):
            return False
        return now_s - max(self._wanted_s, self._online_changed_s) >= self._timings.boot_s

    def _looks_halted(self, now_s: float) -> bool:
        """Judge a board of unknown state. One that boots or runs must fail this test."""
        assert self._plug
        assert self._status
        if self._status.power_w is None:
            return self._plug.hard_off
        return now_s - self._low_since_s >= self._timings.boot_s / 2
