"""These tests cover a service's modes: the trial's coin and blocks, and the safety net."""

import itertools
from random import Random

import pytest

from joulepace.controller.governor.cycle import Interval
from joulepace.controller.governor.safety_net import SafetyNet
from joulepace.controller.governor.supervisor import Supervisor
from joulepace.controller.governor.trial import TrialSettings


class Bench:
    """This runs a supervisor in intervals of 20 s, and keeps who ran each."""

    def __init__(self, mode="govern", record=(), last_block=0, **trial):
        self.supervisor = Supervisor(20.0, Random(0), SafetyNet(20.0, record), last_block)
        self.supervisor.set_mode(mode, TrialSettings(**trial))
        self.assignments = []
        self._rng = Random(1)
        self._now_s = 0.0

    def run(self, intervals, policy_misses=0.0, governor_misses=0.0):
        """Return a letter for each interval: "p" for the policy, and "g" for the governor."""
        letters = ""
        for _ in range(intervals):
            is_watching = self.supervisor.is_watching
            missed = self._rng.random() < (governor_misses if is_watching else policy_misses)
            asked_khz = None if is_watching else 600_000
            latency_ms = 90 if missed else 50
            interval = Interval(20, "valid", 1, 9, 0, latency_ms, 80, asked_khz, None, 2, "")
            self.assignments.append(self.supervisor.assignment)
            self._now_s += 20
            self.supervisor.on_interval(interval, self._now_s)
            letters += "g" if is_watching else "p"
        return letters


def lengths(letters, letter):
    return [len(list(run)) for key, run in itertools.groupby(letters) if key == letter]


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_a_coin_gives_whole_blocks_to_each_arm(share):
    bench = Bench("trial", block_s=95, baseline_share=share)
    letters = bench.run(10_000)
    blocks = [(key, len(list(run))) for key, run in itertools.groupby(bench.assignments)]
    assert [(key.block, length) for key, length in blocks] == [(n, 5) for n in range(1, 2001)]
    assert [each.arm == "baseline" for each in bench.assignments] == [c == "g" for c in letters]
    stddev = (share * (1 - share) / len(blocks)) ** 0.5
    assert letters.count("g") / len(letters) == pytest.approx(share, abs=4 * stddev)
    # Strict turns could fall in step with a job that runs every other block.
    assert max(lengths(letters, "p")) > 15


def test_no_block_number_is_used_twice():
    bench = Bench("trial", last_block=7)
    for mode in ("watch", "trial", "trial"):
        bench.run(2)
        bench.supervisor.set_mode(mode, TrialSettings())
    bench.run(1)
    assert [each.block for each in bench.assignments] == [8, 8, None, None, 9, 9, 10]


@pytest.mark.slow
def test_rare_misses_and_a_single_surge_never_hand_back():
    bench = Bench(record=[False] * 1000)
    assert "g" not in bench.run(3, policy_misses=1) + bench.run(40)
    assert "g" not in Bench(record=[False] * 1000).run(50_000, policy_misses=0.002)


def test_a_policy_that_keeps_missing_waits_longer_each_time():
    letters = Bench().run(3000, policy_misses=1)
    assert set(lengths(letters, "p")) == {4}
    assert lengths(letters, "g")[:7] == [30, 60, 120, 240, 480, 960, 960]


def test_the_wait_is_short_again_once_the_policy_has_done_well():
    bench = Bench()
    bench.run(200, policy_misses=1)
    bench.run(400)
    assert bench.run(35, policy_misses=1) == "p" * 4 + "g" * 30 + "p"


def test_a_small_but_steady_excess_hands_back():
    assert "g" in Bench(record=[False] * 1000).run(600, policy_misses=0.03)


def test_only_misses_beyond_the_governors_record_count():
    record = [True, False, False, False] * 100
    assert "g" not in Bench(record=record).run(1000, policy_misses=0.2)
    assert "g" in Bench(record=record).run(30, policy_misses=0.8)


def test_watched_time_adds_to_the_record():
    bench = Bench("watch")
    assert bench.run(200, governor_misses=0.4) == "g" * 200
    bench.supervisor.set_mode("govern", TrialSettings())
    assert "g" not in bench.run(500, policy_misses=0.3)


@pytest.mark.parametrize("record", [[], [False] * 1000], ids=["unknown", "perfect"])
def test_an_overload_keeps_the_policy_away_briefly_and_excuses_nothing_for_good(record):
    bench = Bench(record=record)
    letters = bench.run(300, policy_misses=1, governor_misses=1)
    assert lengths(letters, "g") == [4] * 4
    assert bench.run(300) == "p" * 300
    assert bench.run(10, policy_misses=1) == "p" * 4 + "g" * 6


def test_a_hand_back_in_a_trial_stays_in_the_policys_arm():
    bench = Bench("trial", baseline_share=0.01)
    assert bench.run(30, policy_misses=1) == "p" * 4 + "g" * 26
    assert set(bench.assignments) == {("policy", 1)}


@pytest.mark.parametrize("is_restricted", [False, True])
def test_misses_at_full_speed_count_only_if_the_governor_would_have_more(is_restricted):
    supervisor = Bench().supervisor
    top_khz = 2_000_000
    missed = Interval(20, "valid", 1, 9, 0, 90, 80, top_khz, top_khz, 2, "", at_full_speed=True)
    for number in range(4):
        supervisor.on_interval(missed, 20.0 * number, is_restricted)
    assert supervisor.is_watching is is_restricted
