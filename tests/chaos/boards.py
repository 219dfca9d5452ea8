"""The two kinds of board, as their hardware would show them."""

import contextlib

from joulepace import board_configs
from joulepace.hal.mock import mock_clusters

from support.sysfs import FREQS_KHZ, RAILS_UW, Tree, put


class MockBoard:
    # Its model gives 6.6 W at rest, and little more under the load that it gets here.
    most_w = 9.0

    def __init__(self, state_dir):
        self.options = ["--mock", "odroid-xu3"]
        self._clusters = mock_clusters(board_configs.load("odroid-xu3"), state_dir)
        self.live(0.0)

    def is_steered(self):
        return any(cluster.save() != {"request_khz": "0"} for cluster in self._clusters)

    def live(self, seconds):
        # Workers use the first lanes.
        self._clusters[-1].add_work(0.1 * seconds, lane=8)


class TreeBoard:
    """Its sensors always show the same, so its energy is known closely."""

    most_w = sum(RAILS_UW.values()) / 1e6

    def __init__(self, root, pins_limits):
        self.options = ["--root", root]
        self.sensors = root / "sys/class/hwmon"
        self._tree = Tree(root)
        for first in FREQS_KHZ if pins_limits else ():
            put(self._tree.policy(first) / "scaling_driver", "intel_pstate")
        self._own = self._settings()

    def is_steered(self):
        return self._settings() != self._own

    def live(self, seconds):
        # The governor is set before the speed is.
        with contextlib.suppress(ValueError):
            self._tree.run(seconds, busy_share=0.1)

    def _settings(self):
        names = ("scaling_governor", "scaling_min_freq", "scaling_max_freq")
        return [(self._tree.policy(cpu) / name).read_text() for cpu in FREQS_KHZ for name in names]
