"""When a plug is switched, in simulated time and with the real timings."""

import pytest

from joulepace.controller.power.plug import PlugStatus
from joulepace.controller.power.sequencer import Sequencer
from joulepace.controller.power.settings import PlugSettings
from joulepace.controller.power.timings import Timings


class Bench:
    """A sequencer whose plug is read each second."""

    def __init__(self, online=True, power_w=4.0, is_on=True, **keys):
        self.sequencer = Sequencer(Timings(), online)
        self.sequencer.set_plug(PlugSettings("shelly", "plug", **keys))
        self.now_s, self.is_on, self.power_w, self.is_reachable = 0, is_on, power_w, True
        self.flips_s, self.changes, self.wakes, self.packets = None, [], 0, 0
        self.run(1)

    def run(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            if self.flips_s and self.now_s >= self.flips_s:
                self.apply(True, None)
            if not self.is_reachable:
                self.sequencer.on_plug_failed(is_lost=True)
            elif switch := self.read():
                self.apply(switch.on, switch.flip_back_s)
                self.sequencer.on_switched(switch, self.now_s)
            packet, wake = self.sequencer.take_signals(self.now_s)
            self.packets, self.wakes = self.packets + packet, self.wakes + wake
        return self.changes

    def read(self):
        power_w = self.power_w if self.is_on else 0.0
        return self.sequencer.on_status(PlugStatus(self.is_on, power_w), self.now_s)

    def apply(self, is_on, flip_back_s):
        self.changes += [is_on] if is_on != self.is_on else []
        self.is_on, self.flips_s = is_on, flip_back_s and self.now_s + flip_back_s

    def off(self, succeeds=True, returns=True, is_in_doubt=False):
        if self.sequencer.want_off(True, returns, self.now_s):
            self.sequencer.on_power_off_ended(succeeds, self.now_s, is_in_doubt)

    def on(self, has_signals=False):
        self.sequencer.want_on(has_signals, self.now_s)

    def agent(self, online, power_w):
        self.sequencer.set_online(online, self.now_s)
        self.power_w = power_w

    def halt(self, **keys):
        self.off(**keys)
        self.agent(False, 1.5)

    def problem(self):
        return self.sequencer.problem(self.now_s) or ""


def test_a_board_is_cut_once_its_watts_have_settled_and_its_timer_is_renewed():
    bench = Bench()
    bench.halt()
    assert bench.run(4) == []
    assert bench.run(3) == [False]
    assert bench.run(1000) == [False]
    bench.is_reachable = False
    assert bench.run(120) == [False, True]


@pytest.mark.parametrize(("running_w", "later_w"), [(None, None), (0.9, 0.8), (10, 4)])
def test_a_board_that_may_still_be_shutting_down_gets_the_whole_grace(running_w, later_w):
    bench = Bench(power_w=running_w)
    bench.off()
    bench.agent(False, later_w)
    assert bench.run(119) == []
    assert bench.run(2) == [False]


def test_a_command_that_lost_its_connection_is_proved_by_the_watts():
    bench = Bench()
    bench.halt(succeeds=False, is_in_doubt=True)
    assert (bench.run(7), bench.problem()) == ([False], "")


@pytest.mark.parametrize(("running_w", "later_w"), [(None, None), (0.9, 0.8), (10, 4)])
def test_the_grace_alone_never_cuts_after_such_a_command(running_w, later_w):
    bench = Bench(power_w=running_w)
    bench.off(succeeds=False, is_in_doubt=True)
    bench.agent(False, later_w)
    assert bench.run(1000) == []
    assert "show no halt" in bench.problem()


def test_the_timer_that_an_earlier_controller_left_is_taken_over():
    bench = Bench(online=False, is_on=False)
    bench.flips_s = 60
    bench.sequencer.keep_off(returns_by_itself=True)
    assert bench.run(1000) == []
    bench.is_reachable = False
    assert bench.run(120) == [True]


def test_keeping_a_node_off_cuts_none_that_is_on():
    bench = Bench(hard_off=True)
    bench.sequencer.keep_off(returns_by_itself=False)
    assert bench.run(1000) == []


def test_a_node_under_a_budget_stays_off_even_if_it_had_a_timer():
    bench = Bench()
    bench.halt()
    bench.run(10)
    bench.off(returns=False)
    bench.run(1)
    bench.is_reachable = False
    assert bench.run(1000) == [False]


@pytest.mark.parametrize("hard_off", [False, True])
@pytest.mark.parametrize("succeeds", [False, True])
def test_only_hard_off_cuts_a_board_whose_command_fails_or_does_nothing(hard_off, succeeds):
    bench = Bench(hard_off=hard_off)
    bench.off(succeeds)
    bench.run(130)
    assert ("still online" in bench.problem()) == (succeeds and not hard_off)
    bench.agent(False, 1.0)
    assert bench.run(1000) == ([False] if hard_off else [])


def test_a_late_break_in_the_network_is_no_halt_even_if_the_plug_was_away():
    bench = Bench()
    bench.off()
    bench.is_reachable = False
    bench.run(200)
    bench.agent(False, 4.0)
    bench.is_reachable = True
    assert bench.run(1000) == []


def test_a_wake_during_the_shutdown_waits_for_it_and_cycles_once():
    bench = Bench()
    bench.off()
    bench.on(has_signals=True)
    bench.run(10)
    bench.agent(False, 4.0)
    assert (bench.run(30), bench.wakes) == ([], 0)
    bench.power_w = 1.5
    assert bench.run(7) == [False]
    assert bench.flips_s
    assert (bench.run(5), bench.wakes) == ([False, True], 1)
    for _ in range(20):
        bench.on()
        assert bench.run(60) == [False, True]
    assert "has not joined" in bench.problem()
    bench.agent(True, 4.0)
    assert not bench.problem()


def test_a_wake_cancels_a_hard_cut_that_has_not_been_made():
    bench = Bench(hard_off=True)
    bench.sequencer.want_off(False, True, bench.now_s)
    bench.on()
    assert bench.run(1000) == []
    assert not bench.sequencer.is_wake_pending


def test_a_wake_cancels_a_command_that_has_not_started():
    bench = Bench()
    assert bench.sequencer.want_off(True, True, bench.now_s)
    bench.on()
    assert not bench.sequencer.confirm_power_off()
    bench.agent(False, 1.0)
    assert bench.run(1000) == []
    assert not bench.sequencer.is_wake_pending


def test_a_wake_that_overtakes_a_cut_still_brings_power():
    bench = Bench(hard_off=True)
    bench.sequencer.want_off(False, False, bench.now_s)
    cut = bench.read()
    bench.on()
    bench.agent(False, 4.0)
    bench.apply(False, None)
    bench.sequencer.on_switched(cut, bench.now_s)
    assert bench.run(10) == [False, True]


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"is_on": False}, [True]),
        ({"power_w": 1.5}, [False, True]),
        ({"power_w": 1.5, "halted_w": 0.2}, []),
        ({"power_w": 4.0}, []),
        ({"power_w": 4.0, "hard_off": True}, []),
        ({"power_w": None}, []),
        ({"power_w": None, "hard_off": True}, [False, True]),
    ],
)
def test_a_new_controller_cycles_only_an_overdue_board_that_looks_halted(keys, changes):
    bench = Bench(online=False, **keys)
    bench.on()
    assert False not in bench.run(170)
    for _ in range(20):
        bench.on()
        bench.run(60)
    assert bench.changes == changes
    assert "has not joined" in bench.problem()


def test_a_board_that_was_seen_running_is_never_cycled():
    bench = Bench(power_w=0.5)
    bench.agent(False, 0.5)
    bench.on()
    assert bench.run(1000) == []


def test_a_plug_that_has_come_on_by_itself_is_not_cut_again():
    bench = Bench()
    bench.halt()
    bench.run(10)
    bench.is_reachable = False
    bench.run(130)
    bench.is_reachable = True
    assert bench.run(1000) == [False, True]
    assert "left on" in bench.problem()


def test_nor_is_it_if_the_answer_to_the_cut_was_lost():
    bench = Bench()
    bench.halt()
    while not (cut := bench.read()):
        bench.now_s += 1
    bench.apply(False, cut.flip_back_s)
    bench.is_reachable = False
    bench.run(130)
    bench.is_reachable = True
    assert bench.run(1000) == [False, True]


def test_signals_go_out_without_a_lost_plug_and_the_board_is_then_not_cut():
    bench = Bench()
    bench.is_reachable = False
    bench.halt()
    bench.on(has_signals=True)
    bench.run(125)
    assert bench.wakes == 1
    bench.is_reachable, bench.power_w = True, 5.0
    assert bench.run(20) == []
    packets = bench.packets
    assert packets > 3
    bench.agent(True, 4.0)
    assert (bench.run(100), bench.packets) == ([], packets)


def test_an_agent_that_outlives_its_cut_shows_a_wrong_outlet():
    bench = Bench(hard_off=True)
    bench.sequencer.want_off(False, True, bench.now_s)
    bench.run(130)
    assert "online while its plug is off" in bench.problem()
