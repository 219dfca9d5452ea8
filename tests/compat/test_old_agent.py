"""A real agent of the release, compiled from its own source, runs under today's controller."""

import contextlib
import lzma
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compat.facts import RELEASE_DATA
from compat.processes import JOULEPACE, LatencySources, json_of, wait_for

import joulepace

from support.processes import WORKERS
from support.sysfs import Tree

pytestmark = pytest.mark.slow

SOURCE = RELEASE_DATA / "agent.tar.xz"
EXTENSIONS = ("agent/_sampler", "wire/chunk_messages")
BUILD_SCRIPT = """
import sys
from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = [
    Extension(f"joulepace.{name.replace('/', '.')}", [f"src/joulepace/{name}.pyx"],
              extra_compile_args=["-O0", "-g0"])
    for name in sys.argv[1:]
]
directives = {"annotation_typing": False, "auto_pickle": False, "language_level": 3}
setup(
    script_args=["-q", "build_ext", "--inplace"],
    package_dir={"": "src"},
    packages=["joulepace"],
    ext_modules=cythonize(extensions, include_path=["src"], compiler_directives=directives),
)
"""
ORDERED_KHZ = 800_000
TOP_KHZ = 2_000_000


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    """Unpack the release's agent, compile it, and return the folder to import from."""
    pytest.importorskip("Cython", reason="needs: pip install Cython setuptools")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(
        ["tar", "-x"], input=lzma.decompress(SOURCE.read_bytes()), cwd=folder, check=True
    )
    subprocess.run([sys.executable, "-P", "-c", BUILD_SCRIPT, *EXTENSIONS], cwd=folder, check=True)
    return folder / "src"


@pytest.fixture
def sources():
    with contextlib.closing(LatencySources()) as sources:
        yield sources


def start_controller(launcher, sources, *nodes):
    return launcher.controller(
        f'[[service]]\nname = "blog"\ntarget_ms = 500\ninterval_s = 0.5\nnodes = {list(nodes)}\n'
        f'policy = "performance"\nfreqs_mhz = [{ORDERED_KHZ // 1000}]\n{sources.prometheus_table()}'
    )


def start_old_agent(launcher, old_source, name, *options):
    identity = ("--controller", launcher.address, "--name", name, "--state-dir", name)
    return launcher.spawn(*JOULEPACE, "agent", *identity, *options, PYTHONPATH=str(old_source))


def wait_for_node(launcher, name, is_ready, what):
    def read():
        nodes = json_of(launcher.folder, "status", "--controller", launcher.address)["nodes"]
        return next((node for node in nodes if node["name"] == name), None)

    return wait_for(read, lambda node: node and is_ready(node), what)


def is_governed(node):
    return node["leased"] and node["freqs_khz"][-1] == ORDERED_KHZ and node["energy_j"]


def test_it_is_governed_and_released_on_a_mock_board(launcher, old_source, sources):
    start_controller(launcher, sources, "old")
    agent = start_old_agent(launcher, old_source, "old", "--mock", "odroid-xu3")
    first = wait_for_node(launcher, "old", is_governed, "the ordered frequency")
    assert f"{old_source.parent}/agent/_sampler" in Path(f"/proc/{agent.pid}/maps").read_text()
    assert first["basis"] == "modelled"
    wait_for_node(launcher, "old", lambda node: node["energy_j"] > first["energy_j"], "more energy")

    sources.close()
    released = wait_for_node(launcher, "old", lambda node: not node["leased"], "the release")
    assert released["online"]
    wait_for_node(launcher, "old", lambda node: node["freqs_khz"][-1] == TOP_KHZ, "its own speed")
    status = json_of(launcher.folder, "status", "--controller", launcher.address)
    assert not any(status["dropped_messages"].values())


def test_it_restores_its_board_when_the_controller_stops(launcher, old_source, sources, tmp_path):
    tree = Tree(tmp_path / "board")
    controller = start_controller(launcher, sources, "old")
    agent = start_old_agent(launcher, old_source, "old", "--root", tree.root)
    wait_for(lambda: tree.read(4, "scaling_setspeed"), str(ORDERED_KHZ).__eq__, "the frequency")
    assert tree.read(4, "scaling_governor") == "userspace"
    measured = wait_for_node(launcher, "old", lambda node: node["energy_j"], "energy")
    assert measured["basis"] == "measured"

    controller.terminate()
    wait_for(tree.governors, ["ondemand", "ondemand"].__eq__, "the board's own governors")
    agent.terminate()
    assert agent.wait(20) == 0
    assert "Traceback" not in agent.output() + controller.output()


def test_its_workers_are_refused_to_a_pool_with_the_remedy(launcher, old_source, caplog):
    launcher.controller()
    start_old_agent(launcher, old_source, "old", "--mock", "odroid-xu3", *WORKERS, 1)
    launcher.agent("new", *WORKERS, 1)
    old = wait_for_node(launcher, "old", lambda node: node["workers"], "the old agent")
    assert any("another release" in problem for problem in old["problems"])
    wait_for_node(launcher, "new", lambda node: node["workers"], "the new agent")

    with joulepace.Pool.connect(launcher.address, isolate=True) as pool:
        assert pool.loop(np.arange)(4).tolist() == [0, 1, 2, 3]
        warning = wait_for(lambda: caplog.text, bool, "a warning")
        assert wait_for_node(launcher, "old", bool, "the old agent")["workers_lent"] == 0
    assert re.search("old.* another release.*deploy", warning)
