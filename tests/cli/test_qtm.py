"""These tests check the results of `joulepace qtm` and `qtm.run`, and their error messages."""

import pickle

import numpy as np
import pytest

import joulepace

from support.processes import run, run_json
from support.qtm_reference import REFERENCES, as_toml

ECKART = REFERENCES[6]["case"]


@pytest.mark.slow
def test_a_case_file_on_workers_gives_the_serial_result(tmp_path):
    (tmp_path / "case.toml").write_text(as_toml(ECKART))
    shown = run_json(
        "qtm", "case.toml", "--particles", 201, "--steps", 60, "--workers", 2,
        "--schedule", "SARSA", "--out", "final.npz", cwd=tmp_path,
    )  # fmt: skip
    serial = joulepace.qtm.run(tmp_path / "case.toml", particles=201, steps=60)
    assert (shown["mean_x"], shown["width"], shown["energy_j"]) == (
        serial.mean_x,
        serial.width,
        None,
    )
    assert [(loop["name"], loop["calls"], len(loop["techniques"])) for loop in shown["loops"]] == [
        ("quantum_potential", 61, 7),
        ("quantum_force", 61, 7),
        ("divergence", 60, 7),
    ]
    with np.load(tmp_path / "final.npz") as saved:
        assert saved["format"] == 1
        for name in ("x", "velocity", "density", "phase"):
            assert np.array_equal(saved[name], getattr(serial, name))


@pytest.mark.slow
def test_the_built_in_case_is_the_eckart_barrier():
    expected = joulepace.qtm.run(ECKART, steps=50)
    assert (
        f"mean x {expected.mean_x:.6f}, width {expected.width:.6f}"
        in run("qtm", "--steps", 50).stdout
    )


def test_the_result_is_known_by_its_public_name():
    result = joulepace.qtm.run(steps=1)
    assert (type(result), type(result).__module__) == (joulepace.qtm.Result, "joulepace.qtm")
    assert pickle.loads(pickle.dumps(result)).mean_x == result.mean_x


def test_progress_is_reported():
    calls = []
    joulepace.qtm.run(steps=3, progress=lambda *call: calls.append(call))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("momentum", "momentun", 'initial.momentun: unknown key (did you mean "momentum"?)'),
        ("V0", "v0", 'potential.v0: unknown key (did you mean "V0"?)'),
        (
            '"sech2"',
            '"eckart"',
            "potential.kind: 'eckart' is not valid; it must be one of free, harm",
        ),
        (
            'kind = "gaussian"',
            "",
            "initial.kind: missing; it must be one of gaussian, two_gaussians",
        ),
        ("sigma = 0.25", "sigma = -1", "initial.sigma: -1 is not valid"),
        ("beta = 4.0", "beta = 5", "initial.beta: it must be 1 / (4 sigma^2), which is 4"),
        ("dt = 0.15", "", "dt: missing"),
        ("steps = 10000", "steps = 1.5", "steps: 1.5 is not valid; it must be a whole number"),
        (
            "[-1.0, 1.0]",
            "[1, -1]",
            "particle_interval: [1, -1] is not valid; it must be two numbers",
        ),
    ],
)
def test_a_wrong_case_names_the_file_the_key_and_the_valid_values(tmp_path, old, new, message):
    path = tmp_path / "case.toml"
    path.write_text(as_toml(ECKART).replace(old, new))
    with pytest.raises(joulepace.InputError) as refusal:
        joulepace.qtm.run(path)
    assert f"{path}: {message}" in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.toml"], "absent.toml: cannot be read"),
        (["--particles", 3], "a whole number from 11"),
        (["--schedule", "guided"], "one of auto, q-learning, sarsa, static"),
        (["--out", "absent/final.npz"], "not a folder that you can write to"),
        (["--out", "a.npz", "--checkpoint", "a.npz"], "a.npz is the checkpoint file"),
        (["--trajectory-every", 5], "add --out"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    assert message in run("qtm", *arguments, status=2, cwd=tmp_path).stderr
