"""Sends sixfold bursts through a real HAProxy to one mock board, under each policy in turn.

The load is 14 requests a second, and 84 for 3 s in every 14. A request takes 30 ms at full speed,
all of which scales with the clock. The target is a p95 of 200 ms. Energy is modelled.
"""

import argparse
import os

from joulepace.cli.display import say, scores_table
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.testbed.run import TestbedPlan, run_testbed
from joulepace.sim.testbed.server_model import CORES, RequestCost

REQUEST_S = 0.03
# This is the rate in each second of one cycle.
CYCLE_RPS = [14] * 11 + [84] * 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="ondemand,model", help="The first is the baseline.")
    parser.add_argument("--bursts", type=int, default=9)
    parser.add_argument("--interval", type=float, default=2.0, help="In seconds.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    plan = TestbedPlan(
        workload="modelled",
        onnx_path=None,
        shape=CYCLE_RPS * args.bursts,
        peak=max(CYCLE_RPS) * REQUEST_S / CORES,
        duration_s=len(CYCLE_RPS) * args.bursts,
        think_s=0.0,
        target=LatencyTarget(200.0, "p95"),
        interval_s=args.interval,
        nodes=1,
        open_loop=True,
        use_log=True,
        freqs_mhz=None,
        seed=args.seed,
        cost=RequestCost(scaling_s=REQUEST_S, fixed_s=0.0),
    )
    results = run_testbed(plan, args.policy.split(","), lambda policy, done_s: None)
    baseline, *others = results
    rows = [(result.policy, result.whole, baseline.whole) for result in others]
    scores_table([(baseline.policy, baseline.whole, None), *rows], "p95")
    for result in results:
        latencies = " ".join(f"{ms or 0:.0f}" for ms in result.series.latency_ms)
        say(f"{result.policy}, p95 in ms by interval: {latencies}")
    say(f"The machine's load average is {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
