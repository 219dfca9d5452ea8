"""Today's commands, JSON, metrics, input files and Python API offer all that the release's did."""

import subprocess
import sys

import pytest
from compat import surface
from compat.facts import RELEASE_DATA, json_shape, recorded

from support.processes import program_or_skip


@pytest.mark.slow
@pytest.mark.parametrize("part", surface.PARTS, ids=lambda part: part.__name__)
def test_every_fact_of_the_release_still_holds(part, tmp_path):
    if part is surface.input_files:
        program_or_skip("ssh", "openssh-client")
    if part is surface.command_output:
        program_or_skip("haproxy")
        program_or_skip("dtc", "device-tree-compiler")
    lost = sorted(recorded(part.__name__) - part(tmp_path))
    assert not lost, "these do not hold:\n" + "\n".join(lost)


@pytest.mark.slow
def test_a_program_written_for_the_release_still_runs(tmp_path):
    program = RELEASE_DATA / "inputs/program.py"
    assert subprocess.check_output([sys.executable, program], cwd=tmp_path, text=True) == "done\n"


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        ({"nodes": [{"name": "a", "workers": 2, "power_w": 1, "new": True}]}, True),
        ({"nodes": [{"name": "a", "workers": 2}]}, False),
        ({"nodes": [{"name": "a", "workers": 2.5, "power_w": 1.5}]}, False),
        ({"nodes": [{"name": "a", "workers": 2, "power_w": 1.5}, {"workers": 2.5}]}, False),
        ({"nodes": {"a": {"name": "a", "workers": 2, "power_w": 1.5}}}, False),
    ],
    ids=[
        "a key added",
        "a key dropped",
        "a type changed",
        "changed in one item",
        "a list made an object",
    ],
)
def test_json_may_only_grow(later, is_compatible):
    earlier = {"nodes": [{"name": "a", "workers": 2, "power_w": 1.5}]}
    assert (json_shape("status", earlier) <= json_shape("status", later)) == is_compatible
