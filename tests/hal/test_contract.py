"""What every board promises: the real drivers over a kernel's files, and the mock."""

import math

import pytest

from joulepace import board_configs
from joulepace.agent.telemetry import Telemetry
from joulepace.hal import linux
from joulepace.hal.board import utilisation
from joulepace.hal.mock import mock_clusters, open_mock_board

from support.sysfs import Tree, put


class RealBoard:
    """The real drivers, over a tree of ordinary files."""

    def __init__(self, folder, board):
        self._tree = Tree(folder, board)
        self._spec = board_configs.load(f"odroid-{board}")
        self.board = self.reopen()
        self.run(0)

    def reopen(self):
        return linux.open_board(self._tree.root, self._spec)

    def run(self, seconds, busy_share=0.0):
        self._tree.run(seconds, busy_share)
        for feed in self.board.feeds:
            feed.refresh(0.0)

    def throttle(self, cap_khz):
        put(self._tree.policy(4) / "scaling_max_freq", cap_khz or 2_000_000)


class MockBoard:
    """The mock board, on a clock of the test's own."""

    def __init__(self, folder, board):
        self._folder = folder
        self._spec = board_configs.load(f"odroid-{board}")
        self._now_s = 0.0
        self._big = mock_clusters(self._spec, folder, lambda: self._now_s)[1]
        self._big.add_work(0)
        self.throttle = self._big.throttle
        self.board = self.reopen()
        self.run(0)

    def reopen(self):
        return open_mock_board(self._spec, self._folder, self._folder, lambda: self._now_s)

    def run(self, seconds, busy_share=0.0):
        self._now_s += seconds
        self._big.add_work(4 * seconds * busy_share)
        self.board.feeds[0].refresh(self._now_s)


def fail_on_late_save(settings):
    pytest.fail(f"{settings} were not saved beforehand")


KINDS = {
    "xu3": (RealBoard, "xu3"),
    "xu4": (RealBoard, "xu4"),
    "mock xu3": (MockBoard, "xu3"),
    "mock xu4": (MockBoard, "xu4"),
}


@pytest.fixture(params=KINDS)
def machine(request, tmp_path):
    cls, board = KINDS[request.param]
    return cls(tmp_path, board)


def test_the_clusters_and_their_frequencies_are_found(machine):
    little, big = machine.board.clusters
    assert (little.cpus, big.cpus) == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert little.freqs_khz == tuple(range(200_000, 1_400_001, 100_000))
    assert big.freqs_khz == tuple(range(200_000, 2_000_001, 100_000))
    assert [*machine.board.frequency_problems, *machine.board.power_problems] == []


@pytest.mark.parametrize(
    ("asked_khz", "ran_khz"),
    [(600_000, 600_000), (1_250_000, 1_300_000), (1, 200_000), (9_000_000, 2_000_000)],
)
def test_a_frequency_is_rounded_up_and_moves_one_cluster(machine, asked_khz, ran_khz):
    machine.board.clusters[1].save()
    machine.board.clusters[1].set_khz(asked_khz, fail_on_late_save)
    machine.run(1)
    assert [cluster.current_khz() for cluster in machine.board.clusters] == [1_400_000, ran_khz]


def test_a_cap_shows_in_what_runs_and_lifts_by_itself(machine):
    big = machine.board.clusters[1]
    big.save()
    big.set_khz(1_400_000, fail_on_late_save)
    machine.throttle(900_000)
    machine.run(1)
    assert big.current_khz() == 900_000
    machine.throttle(None)
    machine.run(1)
    assert big.current_khz() == 1_400_000


def test_another_process_can_restore_what_was_saved(machine):
    saved = machine.board.clusters[1].save()
    machine.board.clusters[1].set_khz(600_000, fail_on_late_save)
    machine.run(1)
    big = machine.reopen().clusters[1]
    assert big.current_khz() == 600_000
    big.restore(saved)
    machine.run(1)
    assert (big.current_khz(), big.save()) == (2_000_000, saved)


def test_a_fixed_frequency_comes_back(machine):
    big = machine.board.clusters[1]
    big.save()
    big.set_khz(800_000, fail_on_late_save)
    saved = big.save()
    big.set_khz(1_800_000, fail_on_late_save)
    big.restore(saved)
    machine.run(1)
    assert big.current_khz() == 800_000


def test_a_thermal_cap_is_not_saved_as_a_setting(machine):
    big = machine.board.clusters[1]
    machine.throttle(900_000)
    saved = big.save()
    big.set_khz(600_000, fail_on_late_save)
    machine.throttle(None)
    big.restore(saved)
    machine.run(1)
    assert big.current_khz() == 2_000_000


def test_utilisation_is_per_cluster(machine):
    before = machine.board.cpu_times()
    machine.run(2, busy_share=0.75)
    assert list(map(utilisation, before, machine.board.cpu_times())) == pytest.approx([0, 0.75])


def test_the_sampler_reads_every_rail(machine):
    telemetry = Telemetry(machine.board)
    machine.run(1, busy_share=0.5)
    telemetry.sampler.sample(0.0)
    telemetry.sampler.sample(0.5)
    report = telemetry.report(leased=False, problems=[])
    assert {rail.name for rail in report.rails} - {"base"} == {"a15", "a7", "mem", "gpu"}
    assert 1 < report.power_w < 12
    assert report.energy_j == pytest.approx(report.power_w / 2)
    assert 30 < report.temperature_c < 90


def test_only_a_sensor_counts_as_measured(machine, request):
    assert machine.board.basis == ("measured" if request.node.callspec.id == "xu3" else "modelled")


@pytest.mark.parametrize("kind", ["xu4", "mock xu3"])
@pytest.mark.parametrize(
    ("freq_khz", "busy_share", "power_w"),
    [
        # V^2 x GHz x (0.262 x busy cores + 0.197) + 0.088 V, at 0.916 V and at 1.314 V.
        (600_000, 0.0, 0.17978),
        (600_000, 1.0, 0.70738),
        (2_000_000, 0.0, 0.79591),
        (2_000_000, 0.5, 2.60538),
    ],
)
def test_modelled_power_follows_frequency_and_load(tmp_path, kind, freq_khz, busy_share, power_w):
    cls, board = KINDS[kind]
    machine = cls(tmp_path, board)
    [a15] = [rail.source for rail in machine.board.rails if rail.name == "a15"]
    assert math.isnan(a15.power_w)
    machine.board.clusters[1].save()
    machine.board.clusters[1].set_khz(freq_khz, fail_on_late_save)
    machine.run(1, busy_share)
    assert a15.power_w == pytest.approx(power_w, abs=1e-4)


def test_an_undriven_mock_is_as_busy_as_its_host_and_warms_up(tmp_path):
    clock = [0.0]
    put(tmp_path / "proc/stat", "cpu  0 0 0 0")
    board = open_mock_board(board_configs.load("odroid-xu3"), tmp_path, tmp_path, lambda: clock[0])
    board.feeds[0].refresh(0.0)
    before, cold_c = board.cpu_times(), board.temperature_c()
    put(tmp_path / "proc/stat", "cpu  30 0 10 60")
    clock[0] = 5.0
    board.feeds[0].refresh(5.0)
    assert list(map(utilisation, before, board.cpu_times())) == pytest.approx([0.4, 0.4])
    assert board.temperature_c() > cold_c + 3
