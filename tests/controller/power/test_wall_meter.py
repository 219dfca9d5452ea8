"""The energy of a plug's readings."""

import pytest

from joulepace.controller.power.plug import PlugStatus
from joulepace.controller.power.timings import Timings
from joulepace.controller.power.wall_meter import WallMeter


@pytest.mark.parametrize(
    ("statuses", "energy_j"),
    [
        pytest.param([(0, 4, None), (1, 6, None), (3, 6, None)], 17, id="watts are added up"),
        pytest.param([(0, 4, None), (60, 4, None), (61, 4, None)], 4, id="a gap adds nothing"),
        pytest.param([(0, 4, None), (1, None, None), (2, 4, None)], 0, id="nor does no reading"),
        pytest.param([(0, 4, 900), (1, 4, 907)], 7, id="a counter comes first"),
        pytest.param([(0, 4, 900), (60, 4, 1000)], 100, id="a counter bridges a gap"),
        pytest.param([(0, 4, 900), (60, 4, 10)], 0, id="unless it was reset"),
        pytest.param([(0, 4, 900), (1, 4, 0), (2, 4, 3), (3, 4, 10)], 15, id="and then goes on"),
        pytest.param([(0, 4, 900), (1, 4, 0), (2, 4, 908)], 8, id="an old total is no energy"),
    ],
)
def test_no_joule_is_invented(statuses, energy_j):
    meter = WallMeter(Timings())
    for now_s, power_w, counter_j in statuses:
        meter.add(PlugStatus(True, power_w, counter_j), now_s)
    assert meter.reading(now_s) == (power_w, energy_j, 1.0)
    assert meter.reading(now_s + 6) is None
