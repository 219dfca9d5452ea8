"""Measures the costs of the sampler, agent, controller, decisions and log intake."""

import argparse
from functools import partial

from agent_cost import agent, agent_with_rule
from controller_cost import controller
from decision_cost import decisions
from intake_cost import intake
from sampler_cost import sampler

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="run only these")
    parser.add_argument("--agent-seconds", type=int, default=36, help="3600 for an hour")
    options = parser.parse_args()
    parts = {
        "sampler": sampler,
        "agent": partial(agent, options.agent_seconds),
        "rule": partial(agent_with_rule, options.agent_seconds),
        "server-rule": partial(agent_with_rule, options.agent_seconds, is_server=True),
        "controller": controller,
        "decisions": decisions,
        "intake": intake,
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {min(unknown)}; the parts are {', '.join(parts)}")
    for name in options.parts or parts:
        parts[name]()
