"""The examples in docs/qtm.md run."""

import re
import tomllib

import joulepace

from support import REPOSITORY


def examples(language):
    return re.findall(f"```{language}\n(.*?)```", (REPOSITORY / "docs/qtm.md").read_text(), re.S)


def test_the_2d_case_runs_without_a_warning(caplog):
    result = joulepace.qtm.run(tomllib.loads(examples("toml")[1]), steps=1)
    assert (result.x.shape, caplog.text) == ((4000, 2), "")


def test_the_user_potential_runs():
    names = {}
    exec(examples("python")[0], names)
    assert names["result"].trajectories.shape == (11, 501)
    # It rolls towards the bottom of the well.
    assert 0.05 < names["result"].mean_x < 0.1
