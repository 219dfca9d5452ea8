"""Runs emulated 32-bit ARM agents with a controller and agents of this machine's own kind."""

import contextlib
import functools
import json
import os
import platform
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import joulepace
from joulepace.common.schema import parse
from joulepace.firmware_tools.deploy import paths
from joulepace.firmware_tools.deploy.code_bundle import collect_code
from joulepace.firmware_tools.deploy.code_plan import COMPILER_REQUIREMENTS, CodePlan
from joulepace.firmware_tools.deploy.facts import HostFacts
from joulepace.firmware_tools.deploy.inventory import DEBIAN_PYTHON, Host
from joulepace.firmware_tools.deploy.paths import HostLayout
from joulepace.firmware_tools.deploy.remote import ActionRunner
from joulepace.pool.runtime import PoolRuntime
from joulepace.wire import keys

from support.fleet import Fleet
from support.processes import JOULEPACE, eventually, run_json
from support.qtm_reference import PLANE_CASES, REFERENCES
from support.sysfs import RAILS_UW, Tree

# Results may differ from a serial run's by this much, since exp and pow round differently on ARM.
TOLERANCE = 1e-9
STEPS = 200
ARM_SUFFIX = ".cpython-311-arm-linux-gnueabihf.so"


@pytest.fixture
def fleet(launcher):
    with contextlib.closing(Fleet(launcher)) as fleet:
        yield fleet


def test_a_deployed_wheel_joins_under_curve_and_measures(fleet, arm):
    prefix = fleet.folder / "prefix"
    tree = Tree(fleet.folder / "xu3")
    fleet.write({"name": "xu3", "prefix": prefix, "python": arm / "python", "root": tree.root})
    assert fleet.deploy("--wheel", arm / "wheel")["xu3"]["joined"]
    node = fleet.node("xu3", lambda node: node.energy_j and node.power_w)
    assert (node.basis, node.power_w) == ("measured", pytest.approx(sum(RAILS_UW.values()) / 1e6))
    pid = json.loads((prefix / "opt/joulepace/process.json").read_text())["pid"]
    sampler = "current/joulepace/agent/_sampler.cpython-311-arm-linux-gnueabihf.so"
    assert sampler in Path(f"/proc/{pid}/maps").read_text()


def start_workers(fleet, arm):
    for name, command in (("arm", [arm / "python", *JOULEPACE[1:]]), ("native", JOULEPACE)):
        keys.issue(fleet.keys, name, "agent", fleet.folder / name)
        fleet.launcher.spawn(
            *(*command, "agent", "--controller", fleet.launcher.address, "--mock", "odroid-xu4"),
            *("--keys", name, "--state-dir", name, "--workers", 1, "--worker-user", os.geteuid()),
        )
    for name in ("arm", "native"):
        fleet.node(name, lambda node: node.workers)


def test_qtm_on_mixed_workers(fleet, arm, monkeypatch):
    def machines(start, stop):
        return np.array([platform.machine()] * (stop - start), "U16")

    # Otherwise the native worker would redo the emulated one's chunks, and always be first.
    no_copies = functools.partialmethod(PoolRuntime.create_autotuner, is_map=True)
    monkeypatch.setattr(PoolRuntime, "create_autotuner", no_copies)
    start_workers(fleet, arm)
    cases = {entry["case"]["name"]: entry["case"] for entry in REFERENCES} | PLANE_CASES
    runs = [
        ("eckart_near_barrier_top", {"particles": 501, "steps": STEPS}),
        ("free_two_gaussians", {"particles": 501, "steps": STEPS}),
        ("two_gaussians_oblique_2d", {"particles": 441, "steps": 10}),
    ]
    with joulepace.Pool.connect(fleet.launcher.address, keys=fleet.keys, isolate=True) as pool:
        where = pool.loop(machines, schedule="static")
        both = {"armv7l", platform.machine()}
        eventually(lambda: set(where(2)) == both, timeout_s=90)
        # Here a default integer has 64 bits, and there 32.
        assert pool.loop(np.arange, schedule="static")(4).tolist() == [0, 1, 2, 3]
        for name, size in runs:
            mixed = joulepace.qtm.run(cases[name], pool=pool, schedule="static", **size)
            serial = joulepace.qtm.run(cases[name], **size)
            assert all(loop.chunks == 2 * loop.calls for loop in mixed.loops)
            error = max(
                np.abs(getattr(mixed, field) - getattr(serial, field)).max()
                for field in ("x", "velocity", "density", "phase")
            )
            print(f"{name}: largest difference from serial {error:.1e}")
            assert error <= TOLERANCE
        assert set(where(2)) == both

    size = ("--particles", 501, "--steps", STEPS)
    lent = run_json("qtm", *size, "--controller", fleet.launcher.address, "--keys", fleet.keys)
    assert lent["width"] == pytest.approx(run_json("qtm", *size)["width"], abs=TOLERANCE)


def test_debians_own_tools_compile_what_a_host_needs(tmp_path):
    """A board without a wheel does this. It runs natively, since the emulated root has no gcc."""
    host = Host(name="own", prefix=str(tmp_path), workers=1)
    command = [DEBIAN_PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]
    found = ActionRunner().gather_facts([], [], str(tmp_path), str(tmp_path / "key"))
    found["include"] = subprocess.check_output(command, text=True).strip()
    facts = parse(HostFacts, found | {"is_running": False, "starts_at_boot": False})
    actions = CodePlan(
        HostLayout(host, ""), collect_code(use_own_modules=False), facts
    ).stage_code()
    assert "compile joulepace/qtm/_mwls.pyx" in [action.description for action in actions]
    # The last action imports every module that the others have compiled.
    for action in actions:
        if action.arguments.get("command", [""])[0] == "gcc":
            action.arguments["command"] += ("-O0",)  # This compiles faster.
        getattr(ActionRunner(), action.method)(**action.arguments)


def test_a_host_with_workers_gets_the_wheels_modules_and_no_compiler(tmp_path, arm):
    host = Host(name="arm", prefix=str(tmp_path), python=str(arm / "python"), workers=1)
    found = ActionRunner().gather_facts([], [], str(tmp_path), str(tmp_path / "key"))
    found |= {"is_running": False, "starts_at_boot": False}
    found |= {"extension_suffix": ARM_SUFFIX, "missing": list(COMPILER_REQUIREMENTS)}
    plan = CodePlan(HostLayout(host, ""), collect_code([arm / "wheel"]), parse(HostFacts, found))
    assert plan.install_packages() == []
    # The last action imports every module under emulation.
    for action in plan.stage_code():
        getattr(ActionRunner(), action.method)(**action.arguments)
    folder = Path(HostLayout(host, "").resolve(paths.NEXT_CODE))
    staged = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.so")}
    [wheel] = (arm / "wheel").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        # A host does not run the simulator.
        names = [name for name in archive.namelist() if not name.startswith("joulepace/sim/")]
        assert staged == {name: archive.read(name) for name in names if name.endswith(".so")}
