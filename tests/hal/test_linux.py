"""Recognising a machine, and what else only real kernels do."""

import shutil

import pytest

from joulepace import board_configs
from joulepace.agent.topology import describe_clusters
from joulepace.hal import linux
from joulepace.hal.board import CpuTime
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.spec import BoardSpec

from support.sysfs import Tree, add_policy, put

XU3 = board_configs.load("odroid-xu3")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "board"),
    [
        *(
            ("device-tree/compatible", f"hardkernel,{name}\0samsung,exynos5800\0", name)
            for name in ("odroid-xu3", "odroid-xu3-lite", "odroid-xu4", "odroid-hc1")
        ),
        ("device-tree/compatible", "hardkernel,odroid-xu\0samsung,exynos5410\0", None),
        ("device-tree/model", "Hardkernel Odroid XU3 Lite\0", "odroid-xu3-lite"),
        ("device-tree/compatible", "raspberrypi,4-model-b\0brcm,bcm2711\0", "raspberry-pi-4"),
        ("device-tree/compatible", "raspberrypi,5-model-b\0brcm,bcm2712\0", "raspberry-pi-5"),
        ("device-tree/compatible", "nvidia,p3449-0000-b00\0nvidia,jetson-nano\0", "jetson-nano"),
        ("cpuinfo", "processor\t: 0\nvendor_id\t: AuthenticAMD\n", "generic-x86"),
        ("cpuinfo", "processor\t: 0\nvendor_id       : IBM/S390\n", None),
    ],
)
def test_a_board_is_recognised(tmp_path, file, text, board):
    put(tmp_path / "proc" / file, text)
    assert board_configs.choose(tmp_path).board == board


def test_an_empty_root_has_nothing_and_says_so(tmp_path):
    board = linux.open_board(tmp_path, BoardSpec())
    assert (board.clusters, board.rails, board.basis, board.temperature_c()) == ([], [], None, None)
    assert "--mock" in board.frequency_problems[0].remedy
    assert "--meter" in board.power_problems[0].remedy


def test_temperature_is_the_hottest_cpu_zone_that_has_a_sensor(tree):
    assert linux.open_board(tree.root, XU3).temperature_c() == 64.5
    put(tree.root / "sys/class/thermal/thermal_zone1/temp", 255_000)
    assert linux.open_board(tree.root, XU3).temperature_c() == 61


def test_amd_has_its_temperature_in_hwmon(tree):
    shutil.rmtree(tree.root / "sys/class/thermal")
    put(tree.root / "sys/class/hwmon/hwmon9/name", "k10temp")
    put(tree.root / "sys/class/hwmon/hwmon9/temp1_input", 48_250)
    assert linux.open_board(tree.root, BoardSpec()).temperature_c() == 48.25


def test_waiting_is_idle_and_guests_count_once(tmp_path):
    put(tmp_path / "proc/stat", "cpu0 10 1 2 50 7 3 4 5 9 1\ncpu1 1 0 0 9\ncpu2 x")
    assert read_cpu_times(tmp_path, [[0], [0, 1, 7], [2]]) == [
        CpuTime(25, 82, 1),
        CpuTime(26, 92, 1),
        None,
    ]


@pytest.mark.parametrize(
    ("spec", "actions_mhz"),
    [(XU3, range(600, 2001, 200)), (BoardSpec(), [200, 500, 700, 1000, 1200, 1500, 1700, 2000])],
)
def test_only_the_big_cluster_is_steered(tree, spec, actions_mhz):
    little, fast = describe_clusters(linux.open_board(tree.root, spec), spec)
    assert little.actions_khz is None
    assert fast.actions_khz == tuple(1000 * mhz for mhz in actions_mhz)


def modelled_w(board):
    board.feeds[0].refresh(0.0)
    return sum(rail.source.power_w for rail in board.rails)


def test_the_pi_4_model_passes_through_its_two_figures_with_a_policy_for_each_cpu(tmp_path):
    for cpu in range(4):
        add_policy(
            tmp_path, cpu, scaling_available_frequencies="600000 1500000 ", scaling_cur_freq=1500000
        )
    spec = board_configs.load("raspberry-pi-4")
    board = linux.open_board(tmp_path, spec)
    powers_w = []
    for busy, idle in [(0, 0), (0, 100), (100, 100)]:
        put(tmp_path / "proc/stat", "\n".join(f"cpu{n} {busy} 0 0 {idle}" for n in range(4)))
        powers_w.append(modelled_w(board))
    assert (board.basis, powers_w[1:]) == ("modelled", pytest.approx([2.7, 6.4], abs=0.01))
    assert describe_clusters(board, spec)[0].actions_khz == (600_000, 1_500_000)


def test_a_model_that_lacks_a_cluster_is_not_used(tmp_path):
    board = linux.open_board(Tree(tmp_path, "xu4").root, board_configs.load("raspberry-pi-4"))
    assert (board.basis, board.rails) == (None, [])
    assert "no cluster with CPU 4-7" in board.frequency_problems[0].what


def test_a_modelled_cluster_that_goes_offline_draws_nothing(tmp_path):
    tree = Tree(tmp_path, "xu4")
    board = linux.open_board(tmp_path, board_configs.load("odroid-xu4"))
    modelled_w(board)
    (tree.policy(4) / "related_cpus").unlink()
    put(tmp_path / "proc/stat", "cpu0 0 0 0 999")
    assert modelled_w(board) == pytest.approx(6.45 + 0.137 + 1.276**2 * 0.053 * 1.4)
