"""Holds the output of `joulepace demo --json` to what the README promises, with wide margins."""

import json
import sys
from pathlib import Path
from statistics import fmean

shown = json.loads(Path(sys.argv[1]).read_text())
govern, qtm = shown["govern"], shown["qtm"]
assert govern["basis"] == "modelled"
full_speed, *learners = govern["results"]
for learner in learners:
    later_days = learner["days"][len(learner["days"]) // 2 :]
    qsr = fmean(day["qsr"] for day in later_days)
    share = (
        fmean(day["rail_energy_j"] for day in later_days) / full_speed["days"][0]["rail_energy_j"]
    )
    print(f"demo, {learner['policy']}: target met in {qsr:.0%}, on {share:.0%} of the rail energy")
    assert any(state["freq_khz"] for state in learner["learned"])
    assert qsr >= 0.75
    assert share <= 0.9
assert [len(loop["techniques"]) > 1 for loop in qtm["loops"]] == [True] * 3
page = Path(shown["report"]).read_text()
for picture in ("cumulative reward by policy", "Trajectories and density", "Chunks of divergence"):
    assert picture in page
