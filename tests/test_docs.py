"""The examples in the manual work, and its reference is whole."""

import dataclasses
import re
import subprocess
import sys

import pytest

from joulepace.controller.config import Config, ServiceConfig, load_config
from joulepace.controller.governor.haproxy.source import HaproxySettings
from joulepace.controller.governor.nginx import NginxSettings
from joulepace.controller.governor.parameters import Learning
from joulepace.controller.governor.parking import ParkingSettings
from joulepace.controller.governor.prometheus import PrometheusSettings
from joulepace.qtm.case import DEFAULT_CASE, load_case

from support import REPOSITORY

TABLES = {"service", "haproxy", "nginx", "prometheus", "parking", "learning"}


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)[1]


def test_the_loop_in_the_readme_runs(tmp_path):
    (tmp_path / "program.py").write_text(example("README.md", "python"))
    assert "calls=100" in subprocess.check_output(
        [sys.executable, tmp_path / "program.py"], text=True
    )


def test_the_steps_under_a_deadline_run(capsys):
    exec(example("docs/energy.md", "python"), {})
    assert capsys.readouterr().out.startswith("100 steps")


def test_the_own_technique_and_selector_run():
    code = example("docs/schedules.md", "python")
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0 1 2 3 4]\n"


@pytest.mark.parametrize("page", ["README.md", "docs/governing.md"])
def test_the_configurations_load(tmp_path, page):
    (tmp_path / "blog.toml").write_text(example(page, "toml"))
    assert load_config(tmp_path / "blog.toml").service[0].name == "blog"


def test_the_case_shown_is_the_built_in_one(tmp_path):
    (tmp_path / "case.toml").write_text(example("docs/qtm.md", "toml"))
    assert load_case(tmp_path / "case.toml") == dataclasses.replace(
        DEFAULT_CASE, particle_interval=DEFAULT_CASE.ends
    )


@pytest.mark.parametrize(
    "table",
    [
        Config,
        ServiceConfig,
        HaproxySettings,
        NginxSettings,
        PrometheusSettings,
        ParkingSettings,
        Learning,
    ],
)
def test_every_key_is_documented(table):
    page = (REPOSITORY / "docs/configuration.md").read_text()
    keys = {field.name for field in dataclasses.fields(table)} - TABLES
    assert {key for key in keys if f"`{key}`" not in page} == set()
