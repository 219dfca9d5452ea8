"""These tests run jobs at a real controller, with `qtm --submit`, `--collect` and `--discard`."""

import shutil

import numpy as np
import pytest

from support import DATA
from support.processes import WORKERS, children_of, eventually, is_alive, run, run_json

pytestmark = pytest.mark.slow

CROSSING = """
mass = 2000.0
dt = 40.0
steps = 500
particles = 201
[initial]
kind = "gaussian"
x0 = 0.0
sigma = 0.25
momentum = 12.0
[potential]
kind = "sech2"
V0 = 0.0364
alpha = 0.5
xb = 3.0
"""


def have_same_arrays(first, second):
    one, other = np.load(first), np.load(second)
    return set(one) == set(other) and all(np.array_equal(one[key], other[key]) for key in one)


def test_a_run_outlives_its_controller_and_gives_the_serial_result(launcher, tmp_path):
    controller = launcher.controller()
    qtm = ["qtm", "--controller", launcher.address]
    assert "no agent offers workers" in run(*qtm, "--submit", status=1).stderr
    launcher.agent("a", *WORKERS, 2)
    launcher.node("a")
    case = ["--steps", 400, "--trajectory-every", 2, "--particles", 1501]
    job_id = run_json(*qtm, "--submit", *case, "--schedule", "static", "--workers", 2)["id"]
    eventually(lambda: launcher.status().runs[0].steps_done)
    [job] = children_of(controller.pid)
    controller.kill()
    eventually(lambda: not is_alive(job))
    assert np.load(tmp_path / f"state.db.runs/{job_id}/checkpoint.npz")["format"] == 1

    launcher.controller()
    summary = run_json(*qtm, "--collect", job_id, "--out", tmp_path / "held.npz")
    assert (summary["steps"], list(summary["loops"][0]["techniques"])) == (400, ["static"])
    run("qtm", *case, "--out", tmp_path / "serial.npz")
    assert have_same_arrays(tmp_path / "serial.npz", tmp_path / "held.npz")
    assert "400 of 400" in run("status", "--controller", launcher.address).stdout

    stranger = {"XDG_STATE_HOME": str(tmp_path / "stranger")}
    assert "do not have its" in run(*qtm, "--discard", job_id, status=1, env=stranger).stderr
    run(*qtm, "--discard", job_id)
    assert list((tmp_path / "state.db.runs").iterdir()) == []
    assert f"holds no run {job_id}" in run(*qtm, "--collect", job_id, status=1).stderr


def test_a_crossing_is_reported_and_its_output_kept(launcher, tmp_path):
    launcher.controller()
    launcher.agent("a", *WORKERS, 1)
    launcher.node("a")
    (tmp_path / "case.toml").write_text(CROSSING)
    qtm = ["qtm", "--controller", launcher.address]
    job_id = run_json(*qtm, tmp_path / "case.toml", "--submit")["id"]
    done = run(*qtm, "--collect", job_id, "--out", tmp_path / "out.npz", status=1)
    assert "trajectories crossed in step" in done.stderr
    assert f"holds the run to step {np.load(tmp_path / 'out.npz')['steps']}" in done.stderr


def test_a_run_stored_in_format_1_is_taken_up(launcher, tmp_path):
    shutil.copytree(DATA / "runs_format_1", tmp_path / "state.db.runs")
    launcher.controller()
    launcher.agent("a", *WORKERS, 1)
    summary = run_json("qtm", "--controller", launcher.address, "--collect", "0123abcd")
    assert (summary["particles"], summary["steps"]) == (101, 7)


def test_a_damaged_summary_costs_neither_the_result_nor_the_controller(launcher, tmp_path):
    shutil.copytree(DATA / "runs_format_1", tmp_path / "state.db.runs")
    launcher.controller()
    launcher.agent("a", *WORKERS, 1)
    collect = ["qtm", "--controller", launcher.address, "--collect", "0123abcd"]
    run(*collect)
    summary, out = tmp_path / "state.db.runs/0123abcd/summary.json", tmp_path / "out.npz"
    for damaged in (summary.read_bytes()[:100], b"\xff\xfe{", b"[]"):
        summary.write_bytes(damaged)
        out.unlink(missing_ok=True)
        message = run(*collect, "--out", out, status=1).stderr
        assert "run 0123abcd: its summary: " in message
        assert f"{out} holds its result" in message
        assert np.load(out)["steps"] == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--submit", "--out", "x.npz"], "--out does not go with --submit; give it to --collect"),
        (["--mpi", "--workers", 2], "--workers does not go with --mpi"),
        (["--mpi", "--objective", "edp"], "--objective does not go with --mpi"),
        (["--objective", "edp", "--deadline", 1], "--deadline does not go with the objective edp"),
        (["--submit", "--objective", "enrgy"], 'did you mean "energy"'),
        (["--deadline", 0], "--deadline"),
        (["--keys", "k"], "--keys needs --controller ADDR"),
        (["--collect", "../x"], "a run's 8 digits and letters"),
        (["--submit", "--schedule", "gs"], 'did you mean "gss"'),
        (["--submit", "missing.toml"], "missing.toml: cannot be read"),
    ],
)
def test_bad_usage_is_refused_before_any_connection(words, message):
    assert message in run("qtm", *words, status=2).stderr
