"""Services, nodes, budgets and parking come and go while the controller runs."""

import signal
import time
import urllib.request

import pytest

from joulepace.sim.testbed.processes import free_port

from support.processes import eventually, run
from support.rack import budget, parking, service

pytestmark = pytest.mark.slow

READY = {"a": "ready", "b": "ready"}


def test_a_node_comes_back_whatever_a_reload_takes_away(rack, launcher):
    for name in "ab":
        rack.add(name)
    site = rack.open_site()
    parks = service(site) + parking(power_off=True, wake=True)
    rack.start(parks)
    for without in ("parking", "the node", "the service"):
        rack.reload(parks)
        eventually(lambda: len(rack.up()) == 1)
        fewer = service(site, nodes=rack.up()) + parking(power_off=True, wake=True)
        rack.reload({"parking": service(site), "the node": fewer, "the service": ""}[without])
        eventually(lambda: rack.up() == ["a", "b"] and site.states() == READY, what=without)
        eventually(lambda: not any(each.parked for each in launcher.status().services))
    eventually(lambda: "blog is no longer governed" in rack.controller.output())
    assert launcher.status().problems == ()
    launcher.node("a", lambda node: not (node.leased or node.services))
    rack.stop()


def test_a_node_whose_plug_is_removed_is_switched_on_and_only_idled(rack, launcher):
    for name in "ab":
        rack.add(name, plug="shelly")
    site = rack.open_site()
    parks = service(site) + parking(power_off=True)
    rack.start(parks + rack["a"].node_table + rack["b"].node_table)
    eventually(lambda: not (rack["a"].plug.is_on and rack["b"].plug.is_on))
    rack.reload(service(site) + parking())
    launcher.service(lambda blog: list(blog.parked.values()) == ["idle"] and not blog.problems)
    rack.stop()
    assert (rack.up(), site.states()) == (["a", "b"], READY)


def test_a_frozen_balancer_delays_only_the_service_that_was_removed(rack, launcher):
    for name in "ab":
        rack.add(name)
    site = rack.open_site()
    rack.start(service(site) + parking())
    launcher.service(lambda blog: "idle" in blog.parked.values())
    site.haproxy.send_signal(signal.SIGSTOP)
    rack.reload("")
    eventually(lambda: "blog was removed, and is still" in str(launcher.status().problems))
    site.haproxy.send_signal(signal.SIGCONT)
    eventually(lambda: not launcher.status().problems and site.states() == READY)
    rack.stop()


def test_the_page_follows_reloads_and_a_node_of_a_pattern_can_be_forgotten(rack, launcher):
    for name in ("web-1", "web-2", "db"):
        rack.add(name)
    site = rack.open_site(("blog", "shop"))
    page = f"127.0.0.1:{free_port()}"
    head = f'http = "{page}"\n'

    def fetch(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{page}/{path}", timeout=60) as answer:
            return answer.read().decode()

    def members():
        return {node.name: node.services for node in launcher.status().nodes}

    rack.allow(100)
    rack.start(head + service(site, nodes=["web-*"]))
    eventually(lambda: members() == {"web-1": ("blog",), "web-2": ("blog",), "db": ()})
    text = head + service(site, "shop", ["web-[2-9]", "db"]) + budget(30, ["web-?"])
    rack.reload(text)
    assert members() == {"web-1": (), "web-2": ("shop",), "db": ("shop",)}
    launcher.service(lambda shop: shop.mode == "governing" and shop.requests)
    eventually(lambda: 'service="shop"' in (now := fetch("metrics")) and '"blog"' not in now)
    assert "shop" in fetch("page/now")
    launcher.configure(text.replace("max_w = 30", "max_w = -1").replace("shop", "blog"))
    rack.controller.send_signal(signal.SIGHUP)
    eventually(lambda: "was not reloaded" in str(launcher.status().problems))
    status = launcher.status()
    assert (status.services[0].name, status.budgets[0].max_w) == ("shop", 30)
    rack.reload(text)
    launcher.node("web-2", lambda node: node.limit_w and node.limit_w < 20)
    for name in ("web-2", "db"):
        rack[name].agent.terminate()
        launcher.node(name, lambda node: not node.online)
    # The share of a node that is lost stays reserved, also through a crash after a heartbeat.
    time.sleep(1.5)
    launcher.budget(lambda site: "keeping their shares" in str(site.problems))
    rack.kill()
    rack.start(text)
    launcher.budget(lambda site: "keeping their shares" in str(site.problems))
    assert launcher.node("web-1", lambda node: node.limit_w).limit_w < 29
    refusal = run("forget", "db", "--controller", launcher.address, status=1)
    assert "take it out of that service's `nodes`" in refusal.stderr
    run("forget", "web-2", "--controller", launcher.address)
    launcher.node("web-1", lambda node: node.limit_w == pytest.approx(30, rel=0.01))
    assert members() == {"web-1": (), "db": ("shop",)}
    assert launcher.budget(lambda site: not site.problems).nodes == ("web-1",)
    rack.stop()
