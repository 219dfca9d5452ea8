"""This benchmark times one decision: a policy sees a sample, learns, and chooses."""

import statistics
import time
from collections import Counter
from random import Random

from rounds import interleaved
from usage import heading, spread

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import IntervalOutcome, Observation, PolicyConfig
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.policies.q_learning import QLearner
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic

STATES = 1000
FREQS_KHZ = range(600_000, 2_000_001, 200_000)
# Each number of users is a state of its own.
TASK = PolicyConfig(LatencyTarget(80.0), FREQS_KHZ, LearningSettings(bin_growth=0.0))
NODES, CORES = 4, 4
SAMPLE_S, THINK_S = 2.0, 2.0
# Of a request, at the top frequency.
WORK_S = 0.015
WARM_DECISIONS = 30
COLD_DECISIONS = 101


class Governed:
    """A policy here governs a queueing formula, whose users walk up and down through all states."""

    def __init__(self, name: str) -> None:
        self._rng = Random(0)
        self._policy = POLICIES[name](TASK, Random(0))
        self._decision = self._policy.choose(1)
        self._turn = 0
        for _ in range(STATES):
            self.decide()
        assert not isinstance(self._policy, QLearner) or len(self._policy.table.rows) == STATES

    def decide(self) -> float:
        """Run one interval, and return the CPU seconds that the policy took."""
        policy, decision = self._policy, self._decision
        users, next_users = (
            STATES - abs(STATES - 1 - (self._turn + ahead) % (2 * STATES - 2)) for ahead in (0, 1)
        )
        self._turn += 1
        step = self._step(users, FREQS_KHZ[decision.action])
        latency_ms = TASK.target.latency_ms(step.so_far)
        outcome = IntervalOutcome(users, decision, decision.action, latency_ms, next_users)
        started_s = time.thread_time()
        policy.observe(step)
        policy.learn(outcome)
        self._decision = policy.choose(next_users)
        return time.thread_time() - started_s

    def decide_in_a_row(self) -> float:
        return statistics.fmean(self.decide() for _ in range(WARM_DECISIONS))

    def _step(self, users: int, freq_khz: int) -> Observation:
        speed = freq_khz / FREQS_KHZ[-1]
        requests = round(users / THINK_S * SAMPLE_S)
        busy = min(requests / SAMPLE_S * WORK_S / speed / (NODES * CORES), 0.99)
        mean_ms = 1000 * WORK_S / speed / (1 - busy**CORES)
        traffic = Traffic(
            Counter(round(mean_ms * (0.5 + self._rng.random())) for _ in range(requests))
        )
        power_w = 2 + 5 * busy * speed**3
        nodes = [
            NodeView(f"node-{at}", freq_khz, True, power_w, busy, CORES) for at in range(NODES)
        ]
        sample = Sample(users, round(busy * NODES * CORES), requests, traffic)
        return Observation(sample, SAMPLE_S, nodes, traffic, 0.0, 10 * SAMPLE_S)


def decisions() -> None:
    """A live controller decides after a sleep, with cold caches, so that is timed too."""
    governed = {name: Governed(name) for name in POLICIES}
    warm = interleaved({name: each.decide_in_a_row for name, each in governed.items()})
    cold = interleaved({name: each.decide for name, each in governed.items()}, COLD_DECISIONS)
    heading("One decision", "In a row, µs of CPU", "Quartiles", "After a sleep", "Quartiles")
    for name in POLICIES:
        cells = (spread([1e6 * each for each in times[name]], ",.0f") for times in (warm, cold))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
