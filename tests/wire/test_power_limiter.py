"""These tests run the limiter on machines whose power follows a formula."""

import random
from statistics import fmean

import pytest

from joulepace.wire.power_limiter import BLIND_AFTER_STEPS, STEP_S, NodeState, PowerLimiter

LOWEST_SPEED = 0.2
# Each has its watts at rest, what a full load adds, and the power of the frequency in that.
BOARD, FIXED_VOLTAGE, SERVER = (7, 5, 2.5), (2.7, 3.7, 1), (40, 260, 3)


def power_w(machine, busy_share, speed_share):
    rest_w, rise_w, exponent = machine
    return (
        rest_w + rise_w * busy_share * (LOWEST_SPEED + speed_share * (1 - LOWEST_SPEED)) ** exponent
    )


def run(limiter, machine, seconds, service_share=1.0, has_batch=False):
    """Return the true power in each step."""
    powers_w, rng = [], random.Random(0)
    for _ in range(round(seconds / STEP_S)):
        busy_share = service_share + (1 - service_share) * limiter.batch_share * has_batch
        powers_w.append(power_w(machine, busy_share, limiter.speed_share))
        speed = LOWEST_SPEED + limiter.speed_share * (1 - LOWEST_SPEED)
        limiter.step(
            NodeState(powers_w[-1] * rng.gauss(1, 0.01), busy_share, speed, has_batch, STEP_S)
        )
    return powers_w


@pytest.mark.parametrize("machine", [BOARD, FIXED_VOLTAGE, SERVER])
@pytest.mark.parametrize("share", [0.3, 0.7])
def test_a_cut_is_met_within_seconds_and_the_limit_is_then_used(machine, share):
    limiter = PowerLimiter(1e3, LOWEST_SPEED, 1.0)
    run(limiter, machine, 10)
    max_w = machine[0] + share * machine[1]
    limiter.set_limit(max_w)
    assert fmean(run(limiter, machine, 4)[4:]) < 1.02 * max_w
    run(limiter, machine, 5)
    assert fmean(run(limiter, machine, 10)) == pytest.approx(max_w, rel=0.02)


def test_a_limit_that_is_not_reached_holds_nothing_back():
    limiter = PowerLimiter(13, LOWEST_SPEED, 1.0)
    assert set(run(limiter, BOARD, 20, 0.5, has_batch=True)) == {12}
    assert limiter.report().shed == "nothing"


@pytest.mark.parametrize(("max_w", "shed"), [(11, "batch"), (8.5, "frequency"), (6, "everything")])
def test_batch_work_goes_before_frequency(max_w, shed):
    limiter = PowerLimiter(max_w, LOWEST_SPEED, 1.0)
    run(limiter, BOARD, 20, 0.5, has_batch=True)
    assert (limiter.report().shed, limiter.batch_share > 0) == (shed, shed == "batch")


@pytest.mark.parametrize("machine", [BOARD, FIXED_VOLTAGE, SERVER])
@pytest.mark.parametrize("loads", [(0.05,), (0.1, 0.4), (1.0, 0.1)])
def test_without_a_sensor_even_a_full_load_keeps_to_the_limit(machine, loads):
    max_w = machine[0] + 0.6 * machine[1]
    limiter = PowerLimiter(max_w, LOWEST_SPEED, 1.0)
    for load in loads * 3:
        run(limiter, machine, 10, load)
    for _ in range(BLIND_AFTER_STEPS):
        limiter.step(NodeState(None, 1.0, 1.0, True, STEP_S))
    assert (limiter.report().is_blind, limiter.batch_share) == (True, 0)
    assert power_w(machine, 1.0, limiter.speed_share) <= max_w
    assert limiter.speed_share > 0.2 or len(loads) == 1
