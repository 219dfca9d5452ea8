"""The mock board's run queue, its own governors, and its power while they switch."""

import pytest

from joulepace import board_configs
from joulepace.common.errors import InputError
from joulepace.hal.mock import REGISTERS_FILE, mock_clusters, open_mock_board
from joulepace.hal.power_model import cluster_power_w

from support.sysfs import put

SPEC = board_configs.load("odroid-xu3")


class Mock:
    """A mock XU3 on a clock of the test's own, and its big cluster as a back end maps it."""

    def __init__(self, folder):
        self.now_s = 100.0
        self.board = open_mock_board(SPEC, folder, folder, lambda: self.now_s)
        self.big = mock_clusters(SPEC, folder, lambda: self.now_s)[1]

    def mhz_after(self, seconds):
        self.now_s += seconds
        return self.board.clusters[1].current_khz() // 1000


@pytest.fixture
def mock(tmp_path):
    return Mock(tmp_path)


def test_the_lanes_add_up(mock):
    assert mock.big.runnable is None
    mock.big.set_runnable(3)
    mock.big.set_runnable(2, lane=7)
    mock.big.set_runnable(1)
    assert mock.board.clusters[1].runnable == 3
    assert mock.mhz_after(1) == 2000
    with pytest.raises(ValueError, match="0 or more tasks"):
        mock.big.set_runnable(-1)


@pytest.mark.parametrize(
    ("governor", "too_soon_s", "soon_enough_s"),
    [
        ("ondemand", 0.007, 0.017),
        ("conservative", 0.13, 0.16),
        ("schedutil", 0.05, 0.3),
        ("ondemand-armbian", 0.04, 0.26),
    ],
)
def test_a_governor_follows_the_tasks_at_its_own_pace(mock, governor, too_soon_s, soon_enough_s):
    mock.big.set_governor(governor)
    assert mock.mhz_after(1.001) == 200
    mock.big.set_runnable(1)
    assert mock.mhz_after(too_soon_s) < 2000
    assert mock.mhz_after(soon_enough_s - too_soon_s) == 2000
    mock.big.set_runnable(0)
    assert mock.mhz_after(3) == 200


def test_the_governor_runs_only_while_no_frequency_is_set(mock):
    mock.big.set_governor("ondemand")
    saved = mock.big.save()
    mock.big.set_khz(900_000)
    assert mock.mhz_after(1) == 900
    mock.big.restore(saved)
    assert mock.mhz_after(0.01) == 200
    mock.big.set_runnable(9)
    mock.big.throttle(1_500_000)
    assert mock.mhz_after(1e6) == 1500


def test_an_unknown_governor_is_refused(mock):
    with pytest.raises(InputError, match="choose one of performance, ondemand"):
        mock.big.set_governor("powersave")


def test_without_a_feed_the_governor_follows_the_hosts_tasks(mock, tmp_path):
    mock.big.set_governor("ondemand")
    for tasks, mhz in [(2, 2000), (0, 200)]:
        put(tmp_path / "proc/stat", f"cpu  0 0 0 0\nprocs_running {tasks}")
        mock.board.feeds[0].refresh(mock.now_s)
        assert mock.mhz_after(0.05) == mhz


def test_power_follows_every_change_between_two_refreshes(mock):
    [a15] = [rail.source for rail in mock.board.rails if rail.name == "a15"]
    mock.big.add_work(0)
    mock.board.feeds[0].refresh(mock.now_s)
    energy_j = 0
    for khz, tasks, span_s in [(2_000_000, 6, 0.01), (900_000, 1, 0.015), (200_000, 0, 0.025)]:
        mock.big.set_khz(khz)
        mock.big.set_runnable(tasks)
        mock.now_s += span_s
        mock.big.add_work(min(tasks, 4) * span_s)
        energy_j += span_s * cluster_power_w(SPEC.cluster_of([4]), khz, min(tasks, 4) / 4)
    mock.board.feeds[0].refresh(mock.now_s)
    assert a15.power_w == pytest.approx(energy_j / 0.05)


def test_registers_of_another_layout_give_a_fresh_board(tmp_path):
    (tmp_path / REGISTERS_FILE).write_bytes(b"\x41" * 16_448)
    assert Mock(tmp_path).mhz_after(1) == 2000
