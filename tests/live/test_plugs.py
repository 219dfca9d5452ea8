"""Parking switches stand-in plugs, each of which powers a real agent and its health check."""

import pytest

from support.plugs import STAND_INS
from support.processes import eventually
from support.rack import budget, parking, service

pytestmark = pytest.mark.slow


def configuration(rack, site, min_nodes, off_status=0):
    text = service(site, nodes=rack.boards)
    text += parking(f"min_nodes = {min_nodes}", power_off=True, off_status=off_status)
    return text + "".join(board.node_table for board in rack.boards.values() if board.plug)


def cut(rack):
    return [board for board in rack.boards.values() if board.plug and not board.plug.is_on]


def test_each_model_is_cut_and_a_node_that_does_not_wake_is_replaced(rack, launcher):
    rack.add("a")
    for model in STAND_INS:
        rack.add(model, plug=model)
    site = rack.open_site()
    # This is how `ssh` ends when the board closes its connection.
    rack.start(configuration(rack, site, 1, off_status=255))
    off = [rack[model] for model in STAND_INS]
    eventually(lambda: cut(rack) == off)
    for board in off:
        launcher.node(board.name, lambda node: node.off_w is not None and node.off_w < 1.3)
        board.can_boot = False
    eventually(lambda: not launcher.status().problems)
    rack.reload(configuration(rack, site, 2))
    broken = eventually(lambda: [board for board in off if board.plug.is_on])[0]
    for board in off:
        board.can_boot = board is not broken
    launcher.service(lambda blog: f"not back in service: {broken.name}" in str(blog.problems))
    eventually(lambda: [node for node in launcher.status().nodes if node.boot_s])
    assert not broken.is_up
    rack.stop()
    assert not cut(rack)
    assert not any(board.unclean_cuts for board in rack.boards.values())


def test_a_plugs_timer_outlives_the_controller_unless_a_budget_forbids_that(rack, launcher):
    for name in "ab":
        rack.add(name, plug="tasmota")
    site = rack.open_site()
    text = configuration(rack, site, 1)
    rack.start(text)

    def timers():
        return [board.plug.outlet.timer for board in cut(rack)]

    eventually(lambda: any(timers()))
    rack.allow(6)
    rack.reload(text + budget(100))
    eventually(lambda: timers() == [None])
    rack.allow(100)
    eventually(lambda: any(timers()))
    rack.kill()
    for board in cut(rack):
        # This skips the two minutes that the timer has yet to run.
        board.plug.outlet.timer = 0, board.plug.outlet.timer[1]
    eventually(lambda: rack.up() == ["a", "b"])
    rack.start(configuration(rack, site, 2))
    launcher.service(lambda blog: blog.mode == "governing" and not blog.parked)
    assert site.states() == {"a": "ready", "b": "ready"}
    rack.stop()
