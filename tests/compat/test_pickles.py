"""Objects that a program pickled under the release still load, as today's public types."""

import pickle

import pytest
from compat.facts import RELEASE_DATA

import joulepace


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((RELEASE_DATA / "stored/objects.pickle").read_bytes())


@pytest.mark.parametrize(
    "name",
    [
        *("LoopStats", "PoolStats", "Turn", "Timing", "Run", "Measurement"),
        *("JoulepaceError", "InputError", "WorkerError"),
    ],
)
def test_each_has_its_public_type(objects, name):
    assert isinstance(objects[name], getattr(joulepace, name))


def test_their_fields_keep_their_values(objects):
    stats = objects["LoopStats"]
    assert (stats.name, stats.calls, stats.nodes[0].name) == ("rows", 11, "api-1")
    assert objects["PoolStats"].steps == 11
    assert objects["Turn"] == joulepace.Turn(n=16, workers=2, worker=1, remaining=1, issued=5)
    assert objects["Timing"].iterations == 3
    assert (objects["Run"].n, objects["Run"].chunks) == (16, 6)
    assert objects["Measurement"].rails[0].power_w == 1.5
    assert isinstance(objects["WorkerError"], TimeoutError)
    assert str(objects["InputError"]).startswith("timeout_s: 'x' is not valid")


def test_a_qtm_result_keeps_its_loops_also_inside_an_error(objects):
    result = objects["Result"]
    assert isinstance(result, joulepace.qtm.Result)
    assert (result.steps, result.x.shape, result.loops[2].name) == (3, (11,), "divergence")
    assert objects["JoulepaceError"].result.steps == 0
