"""Two services share nodes, behind a real HAProxy."""

import csv

import pytest

from support.processes import eventually, run
from support.rack import LOOSE_MS, TOP_KHZ, FileBoard, parking, service

pytestmark = pytest.mark.slow

SITES = ("blog", "shop")


def test_the_stricter_service_sets_the_speed_and_the_parts_of_the_power_add_up(rack, launcher):
    boards = [rack.add(name, kind=FileBoard, busy_share=0.2) for name in "ab"]
    for board in boards:
        board.cores = {"blog.service": 0.6, "shop.service": 0.2}
    site = rack.open_site(SITES)

    def services(shop_ms):
        blog = service(site, "blog", keys='cgroup = "blog.service"')
        return blog + service(site, "shop", keys='cgroup = "shop.service"', target_ms=shop_ms)

    def is_split_by_cgroup(node):
        parts_w = node.power_by_user_w
        return parts_w and parts_w["blog"] == pytest.approx(3 * parts_w["shop"], rel=0.05)

    rack.start(services(LOOSE_MS))
    eventually(lambda: all(board.freq_khz < TOP_KHZ for board in boards))
    node = launcher.node("a", is_split_by_cgroup)
    assert node.services == SITES
    assert sum(node.power_by_user_w.values()) == pytest.approx(node.power_w)
    # Each request takes 2 ms, so this target is missed at any speed.
    rack.reload(services(1))
    launcher.node("b", lambda node: "shop needs the most" in node.reason)
    eventually(lambda: all(board.freq_khz == TOP_KHZ for board in boards))
    eventually(lambda: [each.mode for each in launcher.status().services] == 2 * ["governing"])

    def history_adds_up():
        rows = list(csv.DictReader(run("history", launcher.folder / "state.db").stdout.split("\n")))
        last_w = {row["service"]: float(row["power_w"] or 0) for row in rows}
        # Each board's four rails draw 1.7 W at full speed.
        return sum(last_w.values()) == pytest.approx(3.4, rel=0.05) and last_w

    last_w = eventually(history_adds_up)
    assert last_w.keys() == set(SITES)
    rack.stop()


def test_a_node_is_switched_off_once_when_both_can_spare_it_and_either_wakes_it(rack, launcher):
    for name in "ab":
        rack.add(name)
    site = rack.open_site(SITES)
    switching, needing_both = (parking(f"min_nodes = {n}", True, True) for n in (1, 2))

    def services(blog, shop):
        return service(site, "blog") + blog + service(site, "shop") + shop

    def is_one_off():
        off = {"a", "b"}.difference(rack.up())
        return [site.states(name)[node] for name in SITES for node in off] == ["maint", "maint"]

    def is_all_in_service():
        parked = [each.parked for each in launcher.status().services]
        return not any(parked) and rack.up() == ["a", "b"]

    rack.start(services(switching, ""))
    launcher.service(lambda blog: blog.intervals > 7)
    assert site.states("blog") == site.states("shop") == {"a": "ready", "b": "ready"}
    assert rack["a"].commands == rack["b"].commands == []
    for waking in [(needing_both, switching), (switching, "")]:
        rack.reload(services(switching, switching))
        eventually(is_one_off)
        rack.reload(services(*waking))
        eventually(is_all_in_service)
        assert not any("off off" in " ".join(board.commands) for board in rack.boards.values())
        assert site.states("blog") == site.states("shop") == {"a": "ready", "b": "ready"}
    rack.stop()
