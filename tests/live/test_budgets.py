"""A power budget over real agents, through the loss of everything that it depends on."""

import pytest

from support.processes import SHORT_TIMEOUTS, eventually, run
from support.rack import TOP_KHZ, FileBoard, budget, parking, service

pytestmark = pytest.mark.slow


def is_held_at(max_w):
    """Return a condition for a budget that binds, and is both kept and used."""
    return lambda site: (
        (site.max_w, site.shed) == (max_w, "frequency")
        and 0.85 * max_w <= site.power_w <= 1.02 * max_w
    )


def has_problem(words):
    return lambda owner: any(words in problem for problem in owner.problems)


def is_slowed(rack):
    return all(board.freq_khz < TOP_KHZ for board in rack.boards.values())


def is_at_top(rack):
    return all(board.freq_khz == TOP_KHZ for board in rack.boards.values())


def test_a_budget_without_a_service_follows_its_file_and_outlives_the_controller(rack, launcher):
    mock = rack.add("a", busy_share=1)
    files = rack.add("b", kind=FileBoard, busy_share=1)
    rack.allow(100)
    rack.start(budget(14))
    launcher.budget(is_held_at(14))
    rack.allow(10)
    launcher.budget(is_held_at(10))
    rack.allow("low")
    assert launcher.budget(has_problem("10 W, is kept")).max_w == 10
    rack.kill()
    # Its file is still unreadable, so only the state file knows the last value.
    rack.start(budget(14))
    assert launcher.budget(has_problem("max_w_file")).max_w == 10
    rack.allow("12 W")
    assert launcher.budget(lambda site: is_held_at(12)(site) and not site.problems)
    files.has_sensor = False
    launcher.budget(has_problem("without a reading"))
    eventually(lambda: is_slowed(rack))
    files.has_sensor = True
    launcher.budget(lambda site: is_held_at(12)(site) and not site.problems)
    rack.stop()
    eventually(lambda: is_slowed(rack))
    assert (
        "Lifted" in run("restore", "--root", files.tree.root, "--state-dir", files.state_dir).stdout
    )
    eventually(lambda: files.freq_khz == TOP_KHZ and mock.freq_khz < TOP_KHZ)
    rack.start(budget(14))
    launcher.budget(is_held_at(12))
    rack.reload("")
    eventually(lambda: is_at_top(rack))
    launcher.node("a", lambda node: node.limit_w is None)
    rack.stop()


def test_a_budget_names_the_target_that_it_costs_and_holds_without_a_source(rack, launcher):
    board = rack.add("a", busy_share=1)
    site = rack.open_site()
    rack.allow(100)
    rack.start(service(site, target_ms=1) + budget(9), timeouts=SHORT_TIMEOUTS)
    launcher.budget(lambda site: is_held_at(9)(site) and site.given_up == ("blog",))
    launcher.service(has_problem("given up for the budget site"))
    site.haproxy.kill()
    launcher.node("a", lambda node: not node.leased)
    launcher.budget(lambda site: is_held_at(9)(site) and not site.given_up)
    rack.kill()
    eventually(lambda: "without a controller that renews the budget" in board.agent.output())
    eventually(lambda: is_slowed(rack))


def test_a_plug_can_be_the_meter_of_a_budget(rack, launcher):
    board = rack.add("a", plug="shelly", busy_share=1)
    rack.allow(100)
    rack.start(budget(100) + board.node_table)
    launcher.budget(lambda site: site.power_w == 10)
    rack.allow(7)
    launcher.budget(is_held_at(7))
    assert launcher.node("a").basis == "measured"
    board.plug.fault = "drop"
    launcher.budget(has_problem("without a reading"))
    eventually(lambda: board.plug.power_w <= 7)
    rack.stop()


def test_nodes_go_last_and_stay_off_through_a_stop_and_a_start(rack, launcher):
    for name in "abc":
        rack.add(name, plug="shelly")
    site = rack.open_site()
    # A service that has never had a request cannot tell what it needs, and so wants all nodes.
    site.calm()
    text = service(site) + parking(power_off=True)
    text += budget(100) + "".join(board.node_table for board in rack.boards.values())
    rack.allow(100)
    rack.start(text)
    launcher.budget(lambda site: site.power_w == 12)
    # Each board draws 4 W at any frequency.
    rack.allow(11)

    def settled_off():
        status = launcher.status()
        parked, shed = status.services[0].parked, status.budgets[0].shed
        off_w = [node.off_w for node in status.nodes if node.name in parked]
        if list(parked.values()) == ["off"] and shed == "nodes" and off_w[0] is not None:
            return off_w[0] < 0.5 and rack[min(parked)]
        return None

    off = eventually(settled_off)
    eventually(lambda: off.plug.outlet.timer is None)
    switches = list(off.plug.outlet.switches)
    rack.stop()
    assert (off.plug.is_on, site.states()[off.name]) == (False, "maint")
    rack.start(text)
    intervals = launcher.service(lambda blog: blog.mode != "waiting").intervals
    launcher.service(lambda blog: blog.intervals > intervals + 5)
    launcher.budget(lambda site: (site.shed, site.power_w) == ("nodes", 8))
    assert off.plug.outlet.switches == switches
    rack.allow(100)
    launcher.service(lambda blog: not blog.parked)
    assert rack.up() == ["a", "b", "c"]
    rack.stop()
