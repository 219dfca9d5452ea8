"""Nodes of two makes get their weights in a real HAProxy, and the operator's own come back."""

import itertools
import time

import pytest

from support.processes import eventually
from support.rack import parking, service

pytestmark = pytest.mark.slow

OWN = {"xu3": 7, "pi": 7}


def test_weights_follow_the_makes_and_always_return_to_the_operators(rack, launcher):
    rack.add("xu3", cost_s=0.0002)
    rack.add("pi", make="raspberry-pi-4", cost_s=0.001)
    site = rack.open_site(weight=7)

    def weighing(keys=""):
        return service(site, keys=keys) + parking("min_nodes = 2")

    def await_ours():
        eventually(lambda: site.weights()["xu3"] == 100 > site.weights()["pi"])
        launcher.service(lambda blog: blog.weights == site.weights())

    rack.start(weighing())
    await_ours()
    site.reload()
    await_ours()
    # HAProxy cannot compare and set in one step, so a weight of ours may just overtake the first.
    by_hand = itertools.cycle(range(101, 256))

    def is_left_alone():
        site.ask(f"set server blog/pi weight {next(by_hand)}")
        time.sleep(0.3)
        return "weights are left to you" in str(launcher.status().services[0].problems)

    eventually(is_left_alone)
    site.ask("set server blog/pi weight 200")
    eventually(lambda: site.weights() == {"xu3": 7, "pi": 200})
    site.ask("set server blog/pi weight 7")
    await_ours()
    rack.reload(weighing('mode = "watch"'))
    eventually(lambda: site.weights() == OWN)
    rack.reload(weighing())
    await_ours()
    rack.reload("")
    eventually(lambda: site.weights() == OWN)
    rack.reload(weighing())
    await_ours()
    rack.stop()
    assert site.weights() == OWN
    rack.start(weighing())
    await_ours()
    rack.kill()
    # Even a controller that neither parks nor weighs gives them back.
    rack.start(site.service(["*"]))
    eventually(lambda: site.weights() == OWN)
    rack.stop()
