"""The examples in the manual work, and its reference is whole."""

import dataclasses
import importlib
import inspect
import operator
import re
import subprocess
import sys

import click
import pytest

import joulepace
from joulepace.controller.config import Config, ServiceConfig, load_config
from joulepace.controller.governor.parking import ParkingSettings
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.controller.sources.haproxy.source import HaproxySettings
from joulepace.controller.sources.nginx import NginxSettings
from joulepace.controller.sources.prometheus import PrometheusSettings
from joulepace.qtm.case import DEFAULT_CASE, load_case
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.simulation import run_policy
from joulepace.sim.service.workloads import WORKLOADS

from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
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
        LearningSettings,
    ],
)
def test_every_key_is_documented(table):
    page = (REPOSITORY / "docs/configuration.md").read_text()
    keys = {field.name for field in dataclasses.fields(table)} - TABLES
    assert {key for key in keys if f"`{key}`" not in page} == set()


def test_the_example_of_the_interface_runs(capsys):
    exec(example("docs/api.md", "python"), {})
    assert capsys.readouterr().out.startswith("[2. 3.] [1, 2]\n")


def test_the_interface_is_listed_with_its_arguments():
    page = (REPOSITORY / "docs/api.md").read_text()
    listed = dict(re.findall(r"`([A-Za-z]+(?:\.\w+)?)(\(.*?\))?`", page.partition("```")[0]))
    methods = {f"Pool.{name}" for name in dir(joulepace.Pool) if not name.startswith("_")}
    for name in {*joulepace.__all__, *methods, "qtm.run"}:
        value, arguments = operator.attrgetter(name)(joulepace), listed[name]
        if arguments or inspect.isroutine(value):
            names = [each for each in inspect.signature(value).parameters if each != "self"]
            assert arguments == f"({', '.join(names)})"


def test_the_policy_to_copy_saves_energy():
    names = {}
    exec(example("docs/contributing.md", "python"), names)
    scenario = Scenario(WORKLOADS["wordpress"], LatencyTarget(80.0), "gradual", intervals=20)
    own, full = (
        sum(record.energy_j for record in run_policy(scenario, policy, 0))
        for policy in (names["Creep"], "performance")
    )
    assert own < full


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_shown_exist_with_their_options(page):
    text = page.read_text().replace("\\\n", " ")
    shown = re.findall(r"`joulepace ([a-z][^`]*)`", re.sub("```.*?```", "", text, flags=re.S))
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        shown += re.findall(r"^[^#\n]*?(?<![/\w])joulepace ([a-z][^#\n|]*)", block, re.M)
    for line in shown:
        name, *words = line.partition(" -- ")[0].split()
        command = importlib.import_module(f"joulepace.cli.{name}").command
        if isinstance(command, click.Group) and words and words[0] != "…":
            command = command.commands[words[0]]
        known = {"--help", *(flag for each in command.params for flag in each.opts)}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(words))) <= known, line
