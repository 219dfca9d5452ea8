"""One core and a handful of requests in each sample, as with WordPress in the testbed."""

import heapq
import itertools
from collections import deque
from random import Random

from joulepace.controller.governor.cycle import ControlCycle
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import PolicyConfig
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.sim.load import SHAPES, STEPS_PER_INTERVAL, Load
from joulepace.sim.score import Energy, Scorecard

FREQS_KHZ = list(range(600_000, 2_000_001, 200_000))
OBJECTIVE = LatencyTarget(300.0)
INTERVAL_S, SAMPLE_S, TICK_S = 5.0, 0.5, 0.01
REQUEST_S, THINK_S = 0.029, 1.0


def run(make_policy, seed, keep_alive, unknown_share=0.0, intervals=120):
    """The clients' QSR, and the mean frequency. Some samples may lack their utilisation."""
    rng = Random(seed)
    counts = SHAPES["gradual"](intervals * STEPS_PER_INTERVAL, rng)
    load = Load.scaled(
        counts, 0.8 / REQUEST_S, INTERVAL_S / STEPS_PER_INTERVAL, THINK_S + REQUEST_S
    )
    cycle = ControlCycle(make_policy(PolicyConfig(OBJECTIVE, FREQS_KHZ)), INTERVAL_S)
    scorecard = Scorecard(OBJECTIVE, INTERVAL_S)
    thinking, queue, freqs_khz = [], deque(), []
    for sample in range(round(intervals * INTERVAL_S / SAMPLE_S)):
        khz = cycle.freq_khz or FREQS_KHZ[-1]
        start_s, traffic, arrivals, busy_s = sample * SAMPLE_S, Traffic(), 0, 0.0
        speed = khz / FREQS_KHZ[-1] * rng.gauss(1, 0.05)
        for now_s in itertools.islice(itertools.count(start_s, TICK_S), round(SAMPLE_S / TICK_S)):
            while len(thinking) + len(queue) < load.users(now_s):
                heapq.heappush(thinking, now_s + rng.expovariate(1 / THINK_S))
            while thinking and thinking[0] <= now_s:
                queue.append([heapq.heappop(thinking), REQUEST_S * rng.gammavariate(16, 1 / 16)])
                arrivals += 1
            left_s = TICK_S
            while queue and left_s:
                spent_s = min(left_s, queue[0][1] / speed)
                queue[0][1] -= spent_s * speed
                left_s, busy_s = left_s - spent_s, busy_s + spent_s
                if queue[0][1] < 1e-9:
                    due_s = queue.popleft()[0]
                    latency_s = now_s + TICK_S - left_s - due_s
                    scorecard.add(due_s, latency_s)
                    traffic.answered_ms[round(latency_s * 1000)] += 1
            while thinking and len(thinking) + len(queue) > load.users(now_s):
                thinking.pop()
        busy = min(1.0, busy_s / SAMPLE_S * rng.gauss(0.96, 0.04))
        node = NodeView("node", khz, True, None, None if rng.random() < unknown_share else busy, 4)
        connections = len(queue) + keep_alive * len(thinking)
        cycle.on_sample(
            Sample(connections, len(queue), arrivals, traffic), [node], start_s + SAMPLE_S
        )
        freqs_khz.append(khz)
    score = scorecard.score(0, intervals * INTERVAL_S, Energy(0, 0), Energy(0, 0))
    return score.qsr, sum(freqs_khz) / len(freqs_khz)
