"""Valid and damaged input from the kernel's files, from meters and from firmware."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import board_configs
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.topology import describe_clusters, describe_hardware
from joulepace.hal import linux, sysfs
from joulepace.hal.board import CpuTime
from joulepace.hal.checkup import checkup
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.sensors import pmic
from joulepace.hal.sensors.smartpower import Decoder
from joulepace.wire.agent_messages import Hello, Report
from joulepace.wire.codec import decode, encode

from support.meter import line_3
from support.strategies import EDGES, NOISE, WORDS, damaged, searching
from support.sysfs import Tree, add_vendor_sensors, add_zone, put

milliwatts = st.integers(0, 99_999)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@searching
@given(st.lists(st.integers(0, 10**18 - 1), min_size=1), st.sampled_from(["", " ", " \n"]))
def test_numbers_read_back(folder, numbers, end):
    put(folder / "one", f"{-numbers[0]}{end}")
    put(folder / "many", " ".join(map(str, numbers)) + end)
    assert sysfs.read_int(folder / "one") == -numbers[0]
    assert sysfs.read_ints(folder / "many") == numbers


@pytest.mark.parametrize("text", ["", "<unknown>", "1_000", "٣", "1.5", "1 2", "0x10", "9" * 400])
def test_what_the_kernel_would_not_print_is_no_number(folder, text):
    put(folder / "one", text)
    assert sysfs.read_int(folder / "one") is None


@searching
@given(st.lists(st.integers(0, 2**64 - 1), min_size=4, max_size=10))
def test_cpu_time_with_as_many_columns_as_any_kernel_has(folder, ticks):
    put(folder / "proc/stat", f"cpu  1 1 1 1\ncpu3 {' '.join(map(str, ticks))}\nintr 5 6 7 8")
    total = sum(ticks[:8])
    assert read_cpu_times(folder, [[3], [4]]) == [
        CpuTime(total - sum(ticks[3:5]), total, ticks[1]),
        None,
    ]


@pytest.fixture(scope="module")
def board_files(tmp_path_factory):
    tree = Tree(tmp_path_factory.mktemp("board"))
    add_zone(tree.root, "intel-rapl:0", "package-0")
    add_vendor_sensors(tree.root)
    put(tree.root / "proc/device-tree/model", "Hardkernel Odroid XU3\0")
    put(tree.root / "sys/class/hwmon/hwmon0/shunt_resistor", 10_000)
    (tree.policy(0) / "scaling_available_frequencies").unlink()
    return tree.root, sorted(tree.snapshot())


@pytest.mark.slow
@searching
@given(st.data())
def test_whatever_a_file_holds_an_agent_starts_and_the_controller_understands_it(board_files, data):
    root, every_path = board_files
    by_name = {path.name: path for path in every_path}
    odd = st.sampled_from([*(str(value).encode() for value in EDGES + WORDS), *NOISE, b"9" * 400])
    paths = data.draw(st.lists(st.sampled_from(list(by_name.values())), min_size=1, max_size=4))
    files = {path: path.read_bytes() for path in paths}
    try:
        for path in paths:
            path.write_bytes(data.draw(odd | damaged(files[path])))
        spec = board_configs.choose(root).spec
        board = linux.open_board(root, spec)
        assert all(0 < rail.period_s < 1e9 for rail in board.rails)
        checkup(root, spec, board.clusters)
        clusters = describe_clusters(board, spec)
        hardware, _ = describe_hardware(board, spec, 1, False)
        hello = Hello("n", "s", "r", board.name, board.basis, clusters, 1, None, hardware)
        for message in (hello, Telemetry(board).report(False, [])):
            assert decode(encode(message), [Hello, Report]) == message
    finally:
        for path in paths:
            path.write_bytes(files[path])


@searching
@given(milliwatts, milliwatts)
def test_a_meters_line_gives_its_watts(first_mw, second_mw):
    line_2 = b"5.100,0.900,%.3f,0.012\r\n" % (first_mw / 1000)
    assert Decoder("smartpower2").feed(line_2) == [(first_mw / 1000,)]
    readings = Decoder("smartpower3").feed(line_3(first_mw, second_mw))
    assert readings == [(first_mw / 1000, second_mw / 1000)]


@searching
@given(damaged(line_3(4590, 120) * 2), damaged(b"5.100,0.900,4.590,0.012\r\n" * 2))
def test_a_damaged_log_gives_no_impossible_power(log_3, log_2):
    assert all(
        0 <= watts < 100 for reading in Decoder("smartpower3").feed(log_3) for watts in reading
    )
    assert all(0 <= watts < 1000 for (watts,) in Decoder("smartpower2").feed(log_2))


def pmic_text(amps=2.5, volts=0.8):
    return f"  VDD_CORE_A current(7)={amps:.8f}A\n  VDD_CORE_V volt(15)={volts:.8f}V\n"


@searching
@given(st.floats(0, 20), st.floats(0, 6), damaged(pmic_text().encode()))
def test_the_pi_5s_readings_parse_and_damage_gives_no_impossible_power(amps, volts, data):
    assert pmic.parse(pmic_text(amps, volts)) == {"VDD_CORE": pytest.approx(amps * volts, abs=1e-6)}
    assert all(abs(watts) < 1e6 for watts in pmic.parse(data.decode(errors="replace")).values())
