"""These tests cover trajectories, checkpoints, and what is left when trajectories cross."""

import errno
import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import joulepace
from joulepace.qtm import checkpoint

from support.processes import JOULEPACE, eventually, run
from support.qtm_reference import PLANE_CASES, REFERENCES, as_toml

LINE = {**REFERENCES[3]["case"], "particles": 41}
PLANE = {**PLANE_CASES["two_gaussians_oblique_2d"], "particles": 200}
CASES = {"1-D": LINE, "adaptive": {**LINE, "adaptive": True}, "2-D": PLANE}
# LINE at step 5, with trajectory_every=2. Every later release must resume from it.
FORMAT_1 = Path(__file__).with_name("checkpoint_format_1.npz")
ARRAYS = ("x", "velocity", "density", "phase", "probability", "trajectories", "trajectory_times")


def bits(result):
    """Return what must be bit-identical between two results."""
    return [getattr(result, name).tobytes() for name in ARRAYS], result.steps, result.mean_x


def step_in(path):
    with np.load(path) as saved:
        return int(saved["steps"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.npz"


@pytest.mark.parametrize(("steps", "kept"), [(0, [0]), (6, [0, 3, 6]), (7, [0, 3, 6, 7])])
def test_trajectories_are_the_positions_at_every_kth_step_and_the_last(steps, kept):
    result = joulepace.qtm.run(LINE, steps=steps, trajectory_every=3)
    shorter = [joulepace.qtm.run(LINE, steps=step) for step in kept]
    assert np.array_equal(result.trajectories, [earlier.x for earlier in shorter])
    assert result.trajectory_times.tolist() == [earlier.time for earlier in shorter]
    assert shorter[0].trajectories is None


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_resumed_run_is_bit_identical_and_may_go_further(case, path):
    def stop_at_4(done, steps):
        if done == 4:
            raise KeyboardInterrupt

    def run_to(steps, **options):
        return joulepace.qtm.run(case, steps=steps, trajectory_every=3, **options)

    with pytest.raises(KeyboardInterrupt):
        run_to(7, checkpoint=path, progress=stop_at_4)
    for steps, expected in ((7, [5, 6, 7]), (7, []), (11, [8, 9, 10, 11])):
        done = []
        resumed = run_to(steps, checkpoint=path, progress=lambda step, _, to=done: to.append(step))
        assert (done, bits(resumed)) == (expected, bits(run_to(steps)))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("interval_s", "expected"), [(0, [1, 2, 3]), (3600, [0, 0, 0])])
def test_a_checkpoint_is_written_periodically(path, interval_s, expected):
    seen = []
    options = {"checkpoint": path, "checkpoint_interval_s": interval_s}
    joulepace.qtm.run(LINE, steps=3, progress=lambda *_: seen.append(step_in(path)), **options)
    assert (seen, step_in(path)) == (expected, 3)


def test_a_full_disk_costs_neither_the_run_nor_the_earlier_checkpoint(path, monkeypatch, caplog):
    def half_write(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(done, steps):
        monkeypatch.setattr(checkpoint.np, "savez", half_write)

    options = {"checkpoint": path, "checkpoint_interval_s": 0, "progress": fill_disk}
    assert (joulepace.qtm.run(LINE, steps=3, **options).steps, step_in(path)) == (3, 1)
    assert "keeps an earlier step" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "from_python", "status"),
    [(signal.SIGINT, False, 1), (signal.SIGTERM, False, 1), (signal.SIGTERM, True, -15)],
)
def test_a_signal_leaves_a_checkpoint_to_resume_from(launcher, path, stop, from_python, status):
    case = path.with_name("case.toml")
    case.write_text(as_toml({**LINE, "dt": 1e-6, "steps": 10**8}))
    code = "import sys, joulepace; joulepace.qtm.run(sys.argv[1], checkpoint=sys.argv[2])"
    command = [*JOULEPACE, "qtm", case, "--checkpoint"]
    process = launcher.spawn(
        *([sys.executable, "-c", code, case] if from_python else command), path
    )
    eventually(path.exists)
    # Stepping has begun once the process has used two more ticks of CPU time.
    stat = Path(f"/proc/{process.pid}/stat")
    ticks = int(stat.read_text().split()[13])
    eventually(lambda: int(stat.read_text().split()[13]) > ticks + 2)
    process.send_signal(stop)
    assert process.wait(30) == status
    assert "Traceback" not in process.output()
    steps = step_in(path) + 2
    assert steps > 2
    resumed = joulepace.qtm.run(case, steps=steps, checkpoint=path)
    assert resumed.loops[2].calls == 2
    assert np.array_equal(resumed.phase, joulepace.qtm.run(case, steps=steps).phase)


def test_a_format_1_checkpoint_is_resumed(path):
    shutil.copy(FORMAT_1, path)
    resumed = joulepace.qtm.run(LINE, steps=9, trajectory_every=2, checkpoint=path)
    unbroken = joulepace.qtm.run(LINE, steps=9, trajectory_every=2)
    assert resumed.loops[2].calls == 4
    # The file may come from a machine whose exp and log round differently.
    for name in ARRAYS:
        assert np.abs(getattr(resumed, name) - getattr(unbroken, name)).max() < 1e-10


def refusal(path, case=LINE, **options):
    """Return the message with which a run refuses the checkpoint, which it must not change."""
    before = path.read_bytes()
    with pytest.raises(joulepace.InputError, match=f"^{path}: ") as error:
        joulepace.qtm.run(case, **{"steps": 9, "trajectory_every": 2, **options}, checkpoint=path)
    assert path.read_bytes() == before
    return str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"case": {**LINE, "dt": 0.05}}, "another case: dt is 0.04 there and 0.05 here"),
        ({"case": CASES["adaptive"]}, "adaptive is False there and True here"),
        ({"case": {**LINE, "initial": {**LINE["initial"], "x0": 1}}}, "initial.x0 is 0.0 there"),
        ({"case": PLANE}, "belongs to another case"),
        ({"particles": 43}, "particles is 41 there and 43 here"),
        ({"potential": np.cos}, "potential.kind is free there and a function here"),
        ({"trajectory_every": None}, "trajectory_every is 2 there and not set here"),
        ({"steps": 4}, "is at step 5, past 4; ask for 5 steps or more"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(path, options, message):
    shutil.copy(FORMAT_1, path)
    assert message in refusal(path, **options)


def test_only_the_same_function_resumes(path):
    options = {"potential": np.cos, "trajectory_every": 2}
    joulepace.qtm.run(LINE, steps=2, checkpoint=path, **options)
    assert "another potential" in refusal(path, potential=lambda x: 1.001 * np.cos(x))
    resumed = joulepace.qtm.run(LINE, steps=4, checkpoint=path, **options)
    assert bits(resumed) == bits(joulepace.qtm.run(LINE, steps=4, **options))


def test_a_damaged_or_newer_checkpoint_is_refused(path):
    whole = FORMAT_1.read_bytes()
    with np.load(FORMAT_1) as archive:
        saved = dict(archive)
    flipped = bytearray(whole)
    flipped[whole.index(saved["v"].tobytes()) + 100] ^= 1
    for content in (b"", b"mass = 1", whole[:-40], flipped, pickle.dumps(saved)):
        path.write_bytes(content)
        assert "is damaged" in refusal(path)
    for change in ({"x": saved["x"][1:]}, {"steps": 7}, {"c": saved["c"].astype(object)}):
        np.savez(path, **{**saved, **change})
        assert "is damaged" in refusal(path)
    joulepace.qtm.run(LINE, steps=1).save(path)
    assert "is not a QTM checkpoint" in refusal(path)
    np.savez(path, format=2)
    assert "has format 2 and this joulepace reads 1; upgrade" in refusal(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "absent/state.npz"}, "absent/state.npz: cannot be written"),
        ({"checkpoint": "."}, "cannot be read: Is a directory"),
        ({"checkpoint": True}, "it must be a path"),
        ({"pool": 2}, "pool: 2 is not valid; it must be a joulepace.Pool"),
        ({"progress": True}, "progress: it must be a function"),
        ({"checkpoint_interval_s": -1}, "checkpoint_interval_s: -1 is not valid"),
        ({"trajectory_every": 0}, "trajectory_every: 0 is not valid"),
        ({"trajectory_every": 1, "particles": 10**5, "steps": 10**9}, "save them less often"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(joulepace.InputError, match=message):
        joulepace.qtm.run(LINE, **{"progress": lambda *_: pytest.fail("it ran"), **options})


@pytest.mark.parametrize(
    ("case", "position"),
    [
        ({**LINE, "dt": 100}, r"x = \S+"),
        ({**PLANE, "dt": 0.3, "potential": {"kind": "harmonic", "omega": 1}}, r"x = \S+, y = \S+"),
    ],
)
def test_a_crossing_keeps_the_run_so_far(case, position):
    with pytest.raises(joulepace.JoulepaceError, match=f"near {position}; try a dt below") as error:
        joulepace.qtm.run(case, trajectory_every=2)
    partial = pickle.loads(pickle.dumps(error.value)).result
    assert f"crossed in step {partial.steps + 1} " in str(error.value)
    assert partial.steps > 0
    assert bits(partial) == bits(joulepace.qtm.run(case, steps=partial.steps, trajectory_every=2))


def test_a_fold_in_the_plane_is_found_although_the_fits_smooth_it_over():
    def flick(x, y):
        """Throw one particle past its neighbour."""
        return 0 * x, np.where(np.arange(len(x)) == 100, -6e5, 0), 0 * y

    with pytest.raises(joulepace.JoulepaceError, match="crossed in step 1 "):
        joulepace.qtm.run(PLANE, steps=1, potential=flick)


@pytest.mark.slow
def test_the_command_saves_the_run_so_far_when_trajectories_cross(tmp_path):
    (tmp_path / "case.toml").write_text(as_toml({**LINE, "dt": 100}))
    arguments = ["qtm", "case.toml", "--out", "final.npz", "--trajectory-every", 1, "--json"]
    done = run(*arguments, status=1, cwd=tmp_path)
    last = int(
        re.search(r"crossed in step .* final.npz holds the run to step (\d+)", done.stderr)[1]
    )
    with np.load(tmp_path / "final.npz") as saved:
        assert (saved["steps"], len(saved["trajectories"]), done.stdout) == (last, last + 1, "")
        assert (np.diff(saved["x"]) > 0).all()
