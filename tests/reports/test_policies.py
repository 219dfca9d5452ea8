"""These tests cover reports on services and simulations."""

import json
from itertools import accumulate
from pathlib import Path

import pytest

from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.policies.reward import reward
from joulepace.controller.store.database import open_store
from joulepace.controller.store.energy_ledger import EnergyLedger, LedgerEntry
from joulepace.learning.profiles import LoopProfile
from joulepace.reports.state_file import summarise_state
from joulepace.sim.series import MAX_POINTS, Moment, series_of

from support.processes import run
from support.reports import report, state_file

OVERVIEW = "Energy, QoS and cumulative reward by policy"
COURSE = "Latency and load over time"


@pytest.mark.slow
def test_a_simulation_shows_the_figures_that_it_printed(tmp_path):
    flags = "--policy", "isit-tql,pid", "--intervals", 12, "--nodes", 1, "--seeds", 2, "--json"
    text = run("simulate", *flags).stdout
    (tmp_path / "out").write_text(text)
    shown = report(tmp_path / "out")
    for result in json.loads(text)["results"]:
        assert result["series"]["reward"][-1] == pytest.approx(result["reward"], abs=1e-3)
        assert shown.row(result["policy"])[2].startswith(f"{result['saving_over_baseline']:.1%}")
        assert {result["policy"], f"{result['qsr']:.1%}"} <= set(shown.pictures[OVERVIEW])
        assert shown.row(result["policy"])[4] == f"{result['requests']:,.0f}"
    assert "Against “schedutil”; all modelled" in shown.pictures[OVERVIEW]
    assert "The baseline of every saving is “schedutil”" in shown.text
    assert "the baseline's too, is estimated by a power model" in shown.text


@pytest.mark.slow
def test_a_simulation_that_names_no_baseline_is_against_full_speed(tmp_path):
    path = Path(__file__).parents[1] / "data/results_format_1/simulate.json"
    result = json.loads(path.read_text())["results"][-1]
    shown = report(path, out=tmp_path / "report.html")
    assert shown.row(result["policy"])[2].startswith(f"{result['saving']:.1%}")
    assert "Against “performance”; all modelled" in shown.pictures[OVERVIEW]


def test_a_long_series_is_short_and_keeps_its_worst_miss():
    latencies_ms = [None, 70.0] * 5000
    latencies_ms[4001] = 400.0
    series = series_of([Moment(ms, 80, 40, 5.0) for ms in latencies_ms], 20, LearningSettings())
    assert len(series.intervals) <= MAX_POINTS
    assert (series.intervals[-1], series.time_s[-1]) == (10_000, 200_000)
    assert series.reward[-1] == pytest.approx(4999 * 0.1 - 40)
    assert [ms for ms in series.missed_ms if ms] == [400]
    first = series.latency_ms[0], series.requests_per_s[0], series.power_w[0], series.freq_khz[0]
    assert first == (70, 2, 5, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("baseline", "name"),
    [({"policy": "performance"}, "performance"), ({"asked_khz": None}, "watch-only")],
)
def test_a_saving_is_held_against_the_baseline_at_the_same_rate(tmp_path, baseline, name):
    quiet, busy, unseen = ({"requests": count} for count in (200, 2000, 4000))
    intervals = [baseline | quiet | {"power_w": 5}] + [baseline | busy | {"power_w": 10}] * 9
    intervals += [quiet | {"power_w": 4}] * 6 + [busy | {"power_w": 9, "latency_ms": 90}]
    # None of these can be compared.
    intervals += [unseen | {"power_w": 20}, busy | {"power_w": None, "basis": None}]
    intervals += [busy | {"power_w": 1, "basis": "modelled", "latency_ms": None}]
    shown = report(state_file(tmp_path / "state.db", intervals))
    _, count, _, energy, _, saving, qsr, *_ = shown.row("model")
    assert (count, qsr) == ("10", "88.9%")
    assert energy == "1,060 J measured, 20 J modelled, 20 s unknown"
    # 660 J, where the baseline would have used 6 * 100 + 200.
    assert saving == "17.5% (140 J), in 70% of its time"
    assert f"The baseline is “{name}”" in shown.text
    assert "whose power was measured by sensors" in shown.text


@pytest.mark.slow
def test_without_readings_or_a_baseline_nothing_is_invented(tmp_path):
    shown = report(state_file(tmp_path / "state.db", [{"power_w": None, "basis": None}]))
    assert shown.row("model")[3:6] == ["unknown", "-", "-"]
    assert "No saving is given" in shown.text
    assert "Power (W)" not in shown.pictures[COURSE]


def test_the_stored_reward_is_the_learners(tmp_path):
    latencies_ms = [0, 30, 71, 73, 80, 80.5, 500]
    path = state_file(tmp_path / "state.db", [{"latency_ms": ms} for ms in latencies_ms])
    found = [point[0].reward for point in summarise_state(path).services[0].points]
    assert found == pytest.approx([reward(ms, 80, LearningSettings()) for ms in latencies_ms])


@pytest.mark.slow
def test_a_long_history_gives_a_small_report_whatever_the_clock_did(tmp_path):
    steps_s = [20] * 15_000 + [-1.8e9] + [20] * 15_000
    times = [{"ended_unix_s": unix_s} for unix_s in accumulate(steps_s, initial=1.8e9)]
    shown = report(state_file(tmp_path / "state.db", times))
    assert shown.row("model")[1:4] == ["30,002", "6.94 days", "3.6 MJ measured"]
    assert "Running time (days)" in shown.pictures[COURSE]
    assert (tmp_path / "report.html").stat().st_size < 200_000


@pytest.mark.slow
def test_a_state_file_is_read_while_in_use_and_left_as_it_is(tmp_path):
    folder = tmp_path / "odd ?#% name"
    folder.mkdir()
    path = state_file(folder / "state.db", [{}, {}])
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert "Time (UTC)" in report(path, out=tmp_path / "idle.html").pictures[COURSE]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    with open_store(path) as store:
        ledger = EnergyLedger()
        ledger.book(LedgerEntry("xu4-1", "run", "measured", 5000))
        store.save_ledger(ledger)
        store.save_profiles("kick", [LoopProfile("auto", 1024, 4, {"ss": 0.0, "static": 0.405})])
        shown = report(path, out=tmp_path / "live.html")
    assert shown.row("xu4-1") == ["xu4-1", "5 kJ", "measured"]
    assert shown.row("kick")[4:] == ["ss", "-", "static +50% time"]
