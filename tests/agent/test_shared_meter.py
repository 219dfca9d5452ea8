"""One meter, read by one machine, feeding other boards."""

import pytest

from joulepace.controller.fleet import Fleet
from joulepace.controller.store.energy_ledger import EnergyLedger
from joulepace.wire.agent_messages import ClusterInfo, Hello, MeterReport, Report

from support.meter import line_3
from support.sysfs import Tree

CLUSTERS = (ClusterInfo("big", (0,), (600_000, 2_000_000), (600_000, 2_000_000)),)


class MeteredFleet:
    """A controller's fleet, fed with reports that the test makes up."""

    def __init__(self, ledger=None):
        self.fleet = Fleet([], ledger or EnergyLedger())
        self.now_s = 0.0

    def join(self, name, run="1", metered_by=None):
        hello = Hello(name, name, run, "board", "measured", CLUSTERS, metered_by=metered_by)
        self.fleet.greet(name.encode(), hello, self.now_s)

    def report(self, name, own_j=None, freq_khz=600_000, refresh_s=0.0, **counters_j):
        metered = tuple(
            MeterReport(node, 5.0, counter_j, 0.05) for node, counter_j in counters_j.items()
        )
        readings = (1.0 if own_j else None, own_j, 0.0, (), (freq_khz,), (None,), None, True, ())
        report = Report(*readings, refresh_s=refresh_s, metered=metered)
        self.fleet.record(self.fleet.nodes[name], report, self.now_s)

    def status(self, name):
        self.fleet.ledger.mark_saved()
        return self.fleet.nodes[name].status((), self.fleet.ledger)


@pytest.fixture
def site():
    site = MeteredFleet()
    site.join("host")
    site.join("a", metered_by="host")
    return site


def test_only_what_the_meter_counts_from_now_on_is_added_to_a_boards_own(site):
    site.join("a", run="own")
    site.report("a", own_j=100)
    site.report("host", a=100)
    assert site.status("a").energy_j == 100
    assert "--metered-by host" in site.status("host").problems[0]
    site.join("a", run="fed", metered_by="host")
    for counter_j in (110, 130, 130):
        site.report("host", own_j=7, a=counter_j)
    site.report("a", own_j=999)
    assert (site.status("a").energy_j, site.status("a").power_w) == (120, 5)
    assert (site.status("host").energy_j, site.status("host").problems) == (7, ())


def test_restarts_never_count_twice_and_the_controllers_loses_nothing(site):
    for counter_j in (10, 30):
        site.report("host", a=counter_j)
    site = MeteredFleet(EnergyLedger(site.fleet.ledger.unsaved()))
    site.join("host")
    site.join("a", metered_by="host")
    site.report("host", a=50)
    assert site.status("a").energy_j == 40
    site.join("host", run="2")
    for counter_j in (1, 6):
        site.report("host", a=counter_j)
    site.join("a", run="2", metered_by="host")
    for counter_j in (7, 9):
        site.report("host", a=counter_j)
    assert site.status("a").energy_j == 47


def test_a_node_that_was_not_named_cannot_report_a_boards_energy(site):
    site.join("other")
    for counter_j in (1, 1000):
        site.report("other", a=counter_j)
    site.report("a")
    assert (site.status("a").energy_j, site.status("a").power_w) == (None, None)


def test_a_silent_host_is_a_gap(site):
    site.report("host", a=1)
    for site.now_s in (1, 2, 3, 4):
        site.report("a")
    status = site.status("a")
    assert (status.power_w, status.gap_s) == (None, 2)
    assert "host, is offline" in status.problems[0]


def test_a_slow_sensor_is_not_believed_until_it_has_refreshed_twice(site):
    powers_w = []
    site.now_s = 0
    site.report("host", own_j=1, freq_khz=2_000_000, refresh_s=0.25)
    for site.now_s, freq_khz in [(1, 2_000_000), *((1 + n / 5, 600_000) for n in (1, 2, 3, 4))]:
        site.report("host", own_j=1, freq_khz=freq_khz, refresh_s=0.25)
        powers_w.append(site.fleet.nodes["host"].take_view(serving=True).power_w)
    assert powers_w == [1, None, None, None, 1]


def test_a_measured_frequency_that_wanders_is_no_change(site):
    for site.now_s, freq_khz in enumerate([2_000_000, 1_999_312, 2_000_871]):
        site.report("host", own_j=1, freq_khz=freq_khz)
    assert site.fleet.nodes["host"].take_view(serving=True).power_w == 1


@pytest.mark.slow
def test_two_boards_share_the_channels_of_a_meter_on_one_of_them(launcher, meter, tmp_path):
    launcher.controller()
    roots = {name: Tree(tmp_path / f"{name}-root", "xu3").root for name in "ab"}
    with meter.logging(line_3(4000, 7000)):
        launcher.agent(
            "a", "--root", roots["a"], "--meter", f"smartpower3:{meter.link},ch0=a,ch1=b"
        )
        launcher.agent("b", "--root", roots["b"], "--metered-by", "a")
        for name, power_w in [("a", 4), ("b", 7)]:
            node = launcher.node(name, lambda node: node.energy_j and node.power_w)
            assert (node.power_w, node.basis) == (pytest.approx(power_w), "measured")
            assert [rail.power_w for rail in node.rails if rail.counted] == [node.power_w]
    assert meter.received() == b""
    meter.unplug()
    launcher.node("b", lambda node: node.online and node.power_w is None and node.problems)
