"""These tests run real controllers, agents and HAProxy, on mock boards or folders of files."""

import contextlib
import os
import signal
import sqlite3
import types

import pytest

from support.processes import SHORT_TIMEOUTS, eventually, is_alive, run, run_json
from support.sysfs import Tree, put
from support.watchdog import watchdog_of

pytestmark = pytest.mark.slow

OWN = ["ondemand", "ondemand"]
OURS = ["userspace", "userspace"]
with_short_timeouts = pytest.mark.parametrize("timeouts", [SHORT_TIMEOUTS], ids=["short"])


def query(launcher, sql):
    with contextlib.closing(sqlite3.connect(launcher.folder / "state.db")) as database:
        return database.execute(sql).fetchall()


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.fixture
def timeouts():
    """Use the default timeouts, unless the test is marked `with_short_timeouts`."""
    return


@pytest.fixture
def held(launcher, site, tree, timeouts):
    """Start an agent and a controller, and wait until the board is held at 600 MHz."""
    agent = launcher.agent("xu3", "--root", tree.root)
    service = site.service(["xu3"], keys="freqs_mhz = [600]")
    controller = launcher.controller(service, timeouts=timeouts)
    launcher.node("xu3", lambda node: node.leased)
    assert tree.governors() == OURS
    eventually(lambda: [tree.read(n, "scaling_setspeed") for n in (0, 4)] == ["1400000", "600000"])
    return types.SimpleNamespace(agent=agent, controller=controller)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_agent_restores(held, launcher, tree, number):
    held.agent.send_signal(number)
    assert held.agent.wait(20) == 0
    assert tree.governors() == OWN
    assert launcher.node("xu3", lambda node: not node.online).power_w is None


def test_a_killed_agents_watchdog_restores_and_ends(held, launcher, tree):
    watchdog = watchdog_of(held.agent)
    held.agent.kill()
    eventually(lambda: not is_alive(watchdog))
    assert tree.governors() == OWN
    assert not (launcher.folder / "xu3/lease.json").exists()


@with_short_timeouts
def test_a_frozen_agent_loses_the_board_and_wins_it_back(held, launcher, tree):
    held.agent.send_signal(signal.SIGSTOP)
    eventually(lambda: tree.governors() == OWN)
    held.agent.send_signal(signal.SIGCONT)
    eventually(lambda: tree.governors() == OURS)
    held.agent.terminate()
    assert (held.agent.wait(20), tree.governors()) == (0, OWN)
    assert "another program" not in held.agent.output()


def test_killed_with_its_watchdog_an_agent_restores_at_its_next_start(held, launcher, tree):
    os.kill(watchdog_of(held.agent), signal.SIGKILL)
    launcher.node("xu3", lambda node: node.leased and "watchdog" in str(node.problems))
    for process in (held.agent, held.controller):
        process.kill()
        process.wait()
    assert tree.governors() == OURS
    launcher.agent("renamed", "--root", tree.root, state="xu3")
    eventually(lambda: tree.governors() == OWN)


def test_a_board_has_one_agent(held, launcher, tree):
    second = launcher.agent("second", "--root", tree.root)
    assert second.wait(20) == 1
    assert "another agent is steering" in second.output()


@with_short_timeouts
def test_a_frozen_controller_loses_the_board_and_wins_it_back(held, tree):
    held.controller.send_signal(signal.SIGSTOP)
    eventually(lambda: tree.governors() == OWN, timeout_s=10)
    held.controller.send_signal(signal.SIGCONT)
    eventually(lambda: tree.governors() == OURS)


def test_a_stopped_controller_releases(held, tree):
    held.controller.terminate()
    assert held.controller.wait(20) == 0
    eventually(lambda: tree.governors() == OWN)
    assert "lapsed" not in held.agent.output()


def test_a_dead_source_hands_the_board_back_until_it_returns(held, launcher, site, tree):
    site.haproxy.kill()
    eventually(lambda: tree.governors() == OWN)
    service = launcher.service(lambda service: service.mode == "released")
    assert "cannot be reached" in service.problems[0]
    site.start()
    eventually(lambda: tree.governors() == OURS)
    assert launcher.service(lambda service: not service.problems).learned == ()


def test_status_shows_what_really_ran(held, launcher, tree):
    put(tree.policy(4) / "scaling_max_freq", 400_000)
    tree.run(1, busy_share=0.5)
    launcher.node("xu3", lambda node: node.energy_j and node.freqs_khz == (1_400_000, 400_000))
    [node] = run_json("status", "--controller", launcher.address)["nodes"]
    assert (node["online"], node["basis"], node["temperature_c"]) == (True, "measured", 64.5)
    assert (node["freqs_khz"], node["asked_khz"]) == ([1_400_000, 400_000], [1_400_000, 600_000])
    assert node["power_w"] == pytest.approx(1.9)
    text = run("status", "--controller", launcher.address).stdout
    assert all(part in text for part in ("1400/400", "1.90 W", "blog (isit-tql): governing at 600"))


def test_watching_changes_nothing(launcher, site, tree):
    before = tree.snapshot()
    site.keep_busy()
    launcher.controller(site.service(["xu3"]), "--watch-only")
    launcher.agent("xu3", "--root", tree.root)
    service = launcher.service(lambda service: service.intervals >= 5 and service.latency_ms)
    assert (service.mode, service.freq_khz) == ("watching", None)
    assert tree.snapshot() == before
    assert query(launcher, "SELECT * FROM q_rows") == []


def test_a_reload_starts_a_trial_that_gives_a_saving_and_a_bad_mode_changes_nothing(launcher, site):
    site.keep_busy()
    controller = launcher.controller(site.service(["a"], policy="model", keys='mode = "watch"'))
    launcher.agent("a")
    path = launcher.folder / "controller.toml"
    text = path.read_text()

    def reload(keys):
        path.write_text(text.replace('mode = "watch"', keys))
        controller.send_signal(signal.SIGHUP)

    def finished_saving():
        [saving] = run_json("savings", path)["services"]
        return saving if saving["saved_w"] is not None else None

    launcher.service(lambda service: service.mode == "watching" and service.intervals)
    reload('mode = "trail"')
    eventually(lambda: "mode: 'trail'" in "".join(launcher.status().problems))
    assert not launcher.node("a").leased
    reload('mode = "trial"\ntrial.block_s = 0.6')
    launcher.node("a", lambda node: node.leased)
    launcher.node("a", lambda node: not node.leased)
    saving = eventually(finished_saving, timeout_s=60)
    assert (saving["method"], saving["basis"]) == ("trial", "modelled")
    assert min(saving["blocks"], saving["baseline_blocks"]) >= 5


def test_what_was_learned_survives_sigkill(launcher, site):
    site.keep_busy()
    controller = launcher.controller(site.service(["a"]))
    launcher.agent("a")
    before = launcher.service(
        lambda service: "probed" in [state.origin for state in service.learned]
    )
    energy_j = launcher.node("a").energy_j
    controller.kill()
    controller.wait()
    site.calm()
    launcher.controller(site.service(["a"]))
    after = launcher.service(lambda service: service.mode == "governing")
    assert "probed" in [state.origin for state in after.learned]
    assert after.intervals >= before.intervals
    # Each interval and its update are committed together.
    valid = query(launcher, "SELECT count(*) FROM intervals WHERE verdict = 'valid'")
    assert valid == [(sum(state.visits for state in after.learned),)]
    assert launcher.node("a", lambda node: node.power_w).energy_j >= energy_j


def test_services_share_a_controller_and_a_log_but_not_a_learner(launcher, open_site):
    site = open_site(names=("blog", "shop", "wiki"))
    site.keep_busy("blog")
    site.keep_busy("shop")
    launcher.controller(
        site.service(["a"])
        + site.service(["b"], "shop", "performance")
        + site.service(["c", "away"], "wiki")
    )
    for name in "abcd":
        launcher.agent(name)
    launcher.service(lambda blog: blog.learned and blog.learned[0].visits > 2)
    launcher.service(lambda shop: shop.requests and not shop.learned, index=1)
    launcher.service(lambda wiki: wiki.intervals > 2 and not wiki.learned, index=2)
    launcher.node("b", lambda node: node.leased and node.freqs_khz == (1_400_000, 2_000_000))
    launcher.node("c", lambda node: node.leased and node.freqs_khz == (1_400_000, 600_000))
    assert not launcher.node("d").leased
    assert launcher.node("away", lambda node: True).energy_j is None
