"""Holds the output of `joulepace demo --json` to what the README promises, with wide margins."""

import json
import sys
from pathlib import Path
from statistics import fmean

shown = json.loads(Path(sys.argv[1]).read_text())
govern, qtm = shown["govern"], shown["qtm"]
later_days = govern["days"][len(govern["days"]) // 2 :]
qsr = fmean(day["qsr"] for day in later_days)
energy_share = (
    fmean(day["rail_energy_j"] for day in later_days) / govern["full_speed"]["rail_energy_j"]
)
print(f"demo: target met in {qsr:.0%} of intervals, on {energy_share:.0%} of the rail energy")

assert govern["basis"] == "modelled"
assert any(state["origin"] == "probed" for state in govern["learned"])
assert qsr >= 0.75
assert energy_share <= 0.9
assert [len(loop["techniques"]) for loop in qtm["loops"]] == [7, 7, 7]
