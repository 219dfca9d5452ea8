"""What only real kernels do."""

import shutil

import pytest

from joulepace import board_configs
from joulepace.agent.describe import describe_clusters
from joulepace.hal import cpufreq, linux
from joulepace.hal.board import CpuTime
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.sysfs import HardwareError

from support.sysfs import Tree, put

SPECS = [board_configs.load(name) for name in board_configs.names()]
XU3 = board_configs.load("odroid-xu3")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def big(tree):
    return cpufreq.find_clusters(tree.root)[1]


def powers_uw(board):
    return {rail.name: int(rail.source.path.read_text()) for rail in board.rails}


@pytest.mark.parametrize("spec", SPECS, ids=board_configs.names())
def test_board_files_are_consistent(spec):
    assert spec.format == 1
    for cluster in spec.cluster:
        assert len(cluster.freqs_mhz) == len(cluster.model.voltages_mv)
        assert set(cluster.actions_mhz or ()) <= set(cluster.freqs_mhz)


@pytest.mark.parametrize(
    ("board", "name"),
    [("xu3", "Hardkernel Odroid XU3"), ("xu4", "Hardkernel Odroid XU4"), ("xu3-lite", None)],
)
def test_a_board_is_known_by_its_whole_name(tmp_path, board, name):
    spec = linux.identify(Tree(tmp_path, board).root, SPECS)
    assert (spec and spec.name) == name


def test_rails_are_known_by_address(tree):
    tree.add_sensor(7, "1-0040", 9_000_000)
    tree.add_sensor(8, "1-0048", 1, name="tmp102")
    assert powers_uw(linux.open_board(tree.root, XU3)) == {
        "a15": 1_500_000,
        "mem": 50_000,
        "gpu": 100_000,
        "a7": 250_000,
        "ina231-1-40": 9_000_000,
    }


def test_declared_sensors_that_are_absent_are_reported(tree):
    shutil.rmtree(tree.root / "sys/class/hwmon")
    board = linux.open_board(tree.root, XU3)
    assert board.basis == "modelled"
    assert "no INA231 found for a15, mem, gpu, a7" in board.problems[0]


def test_an_empty_root_has_nothing_and_says_so(tmp_path):
    board = linux.open_board(tmp_path, None)
    assert (board.clusters, board.rails, board.basis, board.temperature_c()) == ([], [], None, None)
    assert "--mock" in board.problems[0]


def test_temperature_is_the_hottest_cpu_zone(tree):
    assert linux.open_board(tree.root, XU3).temperature_c() == 64.5


def test_old_kernels_have_no_policy_folders(tree):
    for cpu in range(8):
        link = tree.cpufreq.parent / f"cpu{cpu}/cpufreq"
        link.unlink()
        shutil.copytree(tree.policy(cpu // 4 * 4), link)
    shutil.rmtree(tree.cpufreq)
    assert [each.cpus[0] for each in cpufreq.find_clusters(tree.root)] == [0, 4]


def test_an_offline_cluster_is_skipped(tree):
    (tree.policy(4) / "related_cpus").unlink()
    assert [each.cpus for each in cpufreq.find_clusters(tree.root)] == [(0, 1, 2, 3)]


def test_a_descending_list_is_sorted_and_a_missing_one_is_made_up(tree):
    listing = tree.policy(4) / "scaling_available_frequencies"
    put(listing, "2300000 1700000 1400000 ")
    assert big(tree).freqs_khz == (1_400_000, 1_700_000, 2_300_000)
    listing.unlink()
    put(tree.policy(4) / "cpuinfo_max_freq", 450_000)
    assert big(tree).freqs_khz == (200_000, 300_000, 400_000, 450_000)


@pytest.mark.parametrize("text", ["<unknown>", "", "0", "-1", "4294967295"])
def test_an_unreadable_frequency_is_missing(tree, text):
    put(tree.policy(4) / "scaling_cur_freq", text)
    assert big(tree).current_khz() is None


def test_a_governor_changed_behind_our_back_is_taken_again(tree):
    cluster = big(tree)
    cluster.set_khz(600_000)
    put(tree.policy(4) / "scaling_governor", "performance")
    cluster.set_khz(600_000)
    assert tree.read(4, "scaling_governor") == "userspace"


@pytest.mark.parametrize("folder", ["ondemand", "policy4/ondemand"])
def test_a_governors_tuning_comes_back(tree, folder):
    threshold = tree.cpufreq / folder / "up_threshold"
    put(threshold, 25)
    cluster = big(tree)
    saved = cluster.save()
    cluster.set_khz(600_000)
    put(threshold, 95)
    cluster.restore(saved)
    assert threshold.read_text() == "25\n"


def test_one_refused_write_does_not_stop_a_restore(tree):
    put(tree.cpufreq / "ondemand/up_threshold", 95)
    saved = {"ondemand/gone": "1", "ondemand/up_threshold": "25", "scaling_governor": "powersave"}
    with pytest.raises(HardwareError, match=r"cannot write 1 to .*gone"):
        big(tree).restore(saved)
    assert tree.read(4, "scaling_governor") == "powersave"
    assert (tree.cpufreq / "ondemand/up_threshold").read_text() == "25\n"


def test_the_kernels_verdict_on_a_write_is_not_lost(tree):
    cluster = big(tree)
    (tree.policy(4) / "scaling_setspeed").unlink()
    # It opens, and then refuses the write, as a sysfs file does.
    (tree.policy(4) / "scaling_setspeed").symlink_to("/dev/full")
    with pytest.raises(HardwareError, match="cannot write 600000"):
        cluster.set_khz(600_000)


def test_waiting_is_idle_and_guests_count_once(tmp_path):
    put(tmp_path / "proc/stat", "cpu0 10 1 2 50 7 3 4 5 9 1\ncpu1 1 0 0 9\ncpu2 x")
    assert read_cpu_times(tmp_path, [[0], [0, 1, 7], [2]]) == [
        CpuTime(25, 82),
        CpuTime(26, 92),
        None,
    ]


@pytest.mark.parametrize(
    ("spec", "actions_mhz"),
    [(XU3, range(600, 2001, 200)), (None, [200, 500, 700, 1000, 1200, 1500, 1700, 2000])],
)
def test_only_the_big_cluster_is_steered(tree, spec, actions_mhz):
    little, fast = describe_clusters(linux.open_board(tree.root, spec), spec)
    assert little.actions_khz is None
    assert fast.actions_khz == tuple(1000 * mhz for mhz in actions_mhz)
