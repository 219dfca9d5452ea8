"""Works out the least energy on which a fleet could serve a load that it knew in advance.

The optimum chooses the number of nodes for each interval, and the cheapest of many rules for each
number and rate. It pays for every boot and shutdown. A choice counts as meeting the target if it
does so in a long steady run, which favours the optimum: at that edge, half of all real intervals
would miss.
"""

import functools
import itertools

import numpy as np

from joulepace.controller.governor.traffic import Traffic
from joulepace.sim.load import Load
from joulepace.sim.service._engine import CORES
from joulepace.sim.service.node import SHUTDOWN_S
from joulepace.sim.service.plant import Plant
from joulepace.sim.service.scenario import INTERVAL_S, capacity_rps
from joulepace.wire.speed_rule import SpeedRule

# Each number of nodes is measured at these shares of its capacity.
LOAD_SHARES = (0.02, 0.2, 0.4, 0.55, 0.7, 0.8, 0.9, 1.0)
WARM_UP_S = 30
RUN_S = 120
# A rule starts to rise at the first number of tasks, and reaches the top at the second.
RAMPS = ((3, 5), (4, 7), (6, 10))


def steady_w(scenario, nodes, rate_rps, rule):
    """Return the power of so many nodes under one rule, or None if they miss the target."""
    boards = [scenario.boards[0]] * nodes
    plant = Plant(scenario.workload, Load([rate_rps], 1, 1), True, [1.0] * nodes, 0, boards=boards)
    traffic, energy_j = Traffic(), 0.0
    for until_s in range(10, WARM_UP_S + RUN_S + 1, 10):
        reading = plant.run(until_s, [rule] * nodes)
        if until_s > WARM_UP_S:
            traffic.add(reading.sample.traffic)
            energy_j += reading.energy.boards_j
    met = (scenario.target.latency_ms(traffic) or 0) <= scenario.target.target_ms
    return energy_j / RUN_S if met else None


def cheapest_w(scenario, nodes, rate_rps):
    """Return the power under the cheapest rule that meets the target, or else under full speed."""
    freqs_khz = scenario.boards[0].freqs_khz
    top_khz = freqs_khz[-1]
    powers_w = []
    for knee, full in RAMPS:
        # The lowest floor that is in time is found by bisection.
        low, high = 0, len(freqs_khz)
        while low < high:
            floor_khz = freqs_khz[(low + high) // 2]
            slope = (top_khz - floor_khz) / (full - knee)
            rule = SpeedRule(floor_khz, top_khz, freqs_khz[0], knee, slope, 0.02, 0, 0.7, 0.4)
            if power_w := steady_w(scenario, nodes, rate_rps, rule):
                powers_w.append(power_w)
                high = (low + high) // 2
            else:
                low = (low + high) // 2 + 1
    board, workload = scenario.boards[0], scenario.workload
    busy_cores = min(
        rate_rps * (workload.scaling_s + workload.fixed_s) * board.slowness, CORES * nodes
    )
    top_w = (
        nodes * (board.base_w + board.slow_rails_w + board.idle_w[-1])
        + busy_cores * board.core_w[-1]
    )
    return min(powers_w, default=top_w)


def power_curve(scenario, nodes):
    """Return some rates up to the capacity of so many nodes, and the least power at each."""
    boards = (scenario.boards[0],) * nodes
    most_rps = capacity_rps(scenario.workload, scenario.target, (1.0,) * nodes, True, boards)
    rates_rps = [share * most_rps for share in LOAD_SHARES]
    return rates_rps, [cheapest_w(scenario, nodes, rate_rps) for rate_rps in rates_rps]


def power_curves(pool, scenario):
    """Return a `power_curve` for each number of nodes, from one up."""
    return pool.map(functools.partial(power_curve, scenario), range(1, scenario.nodes + 1))


def optimal_energy_j(scenario, curves, rates_rps):
    """Return the least energy for a rate in each interval, by dynamic programming."""
    board, counts = scenario.boards[0], np.arange(1, scenario.nodes + 1)
    rates_rps = np.asarray(rates_rps)
    costs_j = np.empty((len(rates_rps), len(counts)))
    for column, (own_rps, own_w) in enumerate(curves):
        off_w = (scenario.nodes - counts[column]) * board.off_w
        costs_j[:, column] = INTERVAL_S * (np.interp(rates_rps, own_rps, own_w) + off_w)
        if counts[column] < scenario.nodes:
            costs_j[rates_rps > own_rps[-1], column] = np.inf
    # A cycle is charged when its node is woken. A node is worth keeping on for a shorter pause.
    cycle_j = (board.boot_s + SHUTDOWN_S) * (board.booting_w - board.off_w)
    switching_j = cycle_j * np.maximum(counts[None, :] - counts[:, None], 0)
    totals_j = itertools.accumulate(
        costs_j, lambda best_j, cost_j: (best_j[:, None] + switching_j).min(axis=0) + cost_j
    )
    *_, last_j = totals_j
    return float(last_j.min())
