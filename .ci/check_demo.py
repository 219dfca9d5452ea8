"""Checks an installed wheel, and the output of its `joulepace demo --json`.

Run it with that installation's Python. The demo must do what the README promises, within wide
margins.
"""

import importlib
import json
import sys
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from statistics import fmean

import joulepace

REPOSITORY = Path(__file__).resolve().parent.parent


def check_installation():
    """Check that each `.pyx` module loads compiled from the wheel, and that no asset is lost."""
    package = Path(joulepace.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not an installed wheel"
    sources = [
        path.relative_to(REPOSITORY / "src")
        for part in (REPOSITORY / "src/joulepace").iterdir()
        for path in part.rglob("*.pyx")
    ]
    assert sources
    for source in sources:
        module = importlib.import_module(".".join(source.with_suffix("").parts))
        assert isinstance(module.__spec__.loader, ExtensionFileLoader), f"{source} is not compiled"
        assert Path(module.__file__).is_relative_to(package)
    print(f"demo: {len(sources)} compiled modules under Python {sys.version.split()[0]}")
    assets = Path("controller/web/assets")
    for path in (REPOSITORY / assets).glob("*.*"):
        assert (package / assets / path.name).read_bytes() == path.read_bytes()


def check_governing(govern):
    """Check that each learning policy meets the target on less energy than the kernel takes."""
    assert govern["basis"] == "modelled"
    baseline, *learners = govern["results"]
    assert govern["baseline"] == baseline["policy"] == "schedutil"
    for learner in learners:
        later_days = learner["days"][len(learner["days"]) // 2 :]
        qsr = fmean(day["qsr"] for day in later_days)
        energy_j = fmean(day["rail_energy_j"] for day in later_days)
        share = energy_j / baseline["days"][0]["rail_energy_j"]
        policy = learner["policy"]
        print(f"demo, {policy}: target met in {qsr:.0%}, on {share:.0%} of schedutil's rail energy")
        assert any(state["freq_khz"] for state in learner["learned"])
        assert qsr >= 0.75
        assert share <= 0.9


def check_loops(qtm, report):
    """Check that each of QTM's loops has tried several techniques, and that the report is whole."""
    assert [len(loop["techniques"]) > 1 for loop in qtm["loops"]] == [True] * 3
    page = report.read_text()
    for plot in ("cumulative reward by policy", "Trajectories and density", "Chunks of divergence"):
        assert plot in page


if __name__ == "__main__":
    output = json.loads(Path(sys.argv[1]).read_text())
    check_installation()
    check_governing(output["govern"])
    check_loops(output["qtm"], Path(output["report"]))
