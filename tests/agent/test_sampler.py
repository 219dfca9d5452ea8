import ctypes
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import board_configs
from joulepace.agent._sampler import Sampler
from joulepace.agent.telemetry import Telemetry
from joulepace.hal import linux
from joulepace.hal.board import Rail, SensorFile, power_cell

from support.processes import eventually
from support.sysfs import Tree


def sampler_of(source):
    return Sampler([Rail("rail", source, 0.01)], 0.01, 1.0, 1e5)


@pytest.fixture
def telemetry(tmp_path):
    return Telemetry(linux.open_board(Tree(tmp_path).root, board_configs.load("odroid-xu3")))


@given(st.lists(st.tuples(st.floats(0.001, 1.5), st.none() | st.floats(0, 50, width=32))))
def test_it_agrees_with_a_plain_statement_of_the_rule(steps):
    cell = power_cell()
    sampler = sampler_of(cell)
    now_s = energy_j = covered_s = gap_s = 0.0
    last_w = None
    sampler.sample(now_s)
    for step_s, power_w in steps:
        before_s, now_s = now_s, now_s + step_s
        cell[0] = math.nan if power_w is None else power_w
        # The only rail of a running board cannot read zero.
        power_w = power_w or None
        sampler.sample(now_s)
        if None in (last_w, power_w) or now_s - before_s > 1.0:
            gap_s += step_s
        else:
            energy_j += step_s * (last_w + power_w) / 2
            covered_s += step_s
        last_w = power_w
    assert sampler.totals()[0][:3] == pytest.approx((energy_j, covered_s, gap_s))


@pytest.mark.parametrize(
    ("text", "power_w"),
    [
        ("1500000\n", 1.5),
        ("6250", 0.00625),
        ("2500000.5\r\n", 2.5000005),
        *((bad, math.nan) for bad in ["", "\n", "-5", "inf", "nan", "0x10", "1.2.3", "12 W", "."]),
        ("9" * 20, math.nan),
        ("0" * 40 + "1", math.nan),
    ],
)
def test_what_does_not_parse_is_no_reading(tmp_path, text, power_w):
    (tmp_path / "power").write_text(text)
    sampler = sampler_of(SensorFile(tmp_path / "power", 1e-6))
    sampler.sample(0.0)
    assert sampler.totals()[0][3] == pytest.approx(power_w, nan_ok=True)


def test_it_keeps_sampling_while_python_holds_the_gil(telemetry):
    with telemetry.sampling():
        eventually(lambda: telemetry.sampler.totals()[0][1])
        before_s = telemetry.sampler.totals()[0][1]
        # PyDLL calls keep the GIL. A sampler that needed it would book this time as a gap.
        ctypes.PyDLL(None).usleep(1_500_000)
        time.sleep(0.1)
    _, covered_s, gap_s, _ = telemetry.sampler.totals()[0]
    assert covered_s - before_s > 1.4
    assert gap_s == 0


def test_a_vanished_sensor_is_a_gap_and_never_zero(telemetry, tmp_path):
    def report_at(*times_s):
        for time_s in times_s:
            telemetry.sampler.sample(time_s)
        report = telemetry.report(leased=False, problems=[])
        return report.power_w, report.energy_j, report.gap_s

    assert report_at() == (None, None, 0)
    assert report_at(0, 1) == pytest.approx((1.9, 1.9, 0))
    a15 = tmp_path / "sys/class/hwmon/hwmon2/power1_input"
    a15.unlink()
    assert report_at(2) == pytest.approx((None, 2.3, 1))
    a15.write_text("500000\n")
    assert report_at(3, 4) == pytest.approx((0.9, 3.6, 2))


def test_sensors_that_all_read_zero_give_no_reading(telemetry, tmp_path):
    for path in tmp_path.glob("sys/class/hwmon/*/power1_input"):
        path.write_text("0\n")
    telemetry.sampler.sample(0)
    telemetry.sampler.sample(1)
    report = telemetry.report(leased=False, problems=[])
    assert (report.power_w, report.energy_j, report.gap_s) == (None, None, 1)
    assert report.problems[0] == "the rail a15 gives no reading, so energy is incomplete"
    (tmp_path / "sys/class/hwmon/hwmon2/power1_input").write_text("500000\n")
    telemetry.sampler.sample(2)
    assert [rail.power_w for rail in telemetry.report(False, []).rails] == [0.5, 0, 0, 0]
