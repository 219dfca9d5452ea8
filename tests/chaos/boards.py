"""The two kinds of board, seen from their hardware's side.

Each has the `options` that make an agent use it, and `max_w`, which bounds its power. `is_steered`
tells whether its frequency settings differ from its own, and `advance` lets it run lightly loaded.
"""

import contextlib

from joulepace import board_configs
from joulepace.hal.mock import mock_clusters

from support.sysfs import FREQS_KHZ, RAILS_UW, Tree, put


class MockBoard:
    """A mock Odroid XU3."""

    # Its model gives 6.6 W at rest, and little more under the load that it gets here.
    max_w = 9.0

    def __init__(self, state_dir):
        self.options = ["--mock", "odroid-xu3"]
        self._clusters = mock_clusters(board_configs.load("odroid-xu3"), state_dir)
        self.advance(0.0)

    def is_steered(self):
        return any(cluster.save() != {"request_khz": "0"} for cluster in self._clusters)

    def advance(self, seconds):
        self._clusters[-1].add_work(0.1 * seconds)


class TreeBoard:
    """A board of ordinary files. Its sensors are constant, so its energy is known closely."""

    max_w = sum(RAILS_UW.values()) / 1e6

    def __init__(self, root, pins_limits):
        self.options = ["--root", root]
        self.sensors = root / "sys/class/hwmon"
        self._tree = Tree(root)
        if pins_limits:
            for first_cpu in FREQS_KHZ:
                put(self._tree.policy(first_cpu) / "scaling_driver", "intel_pstate")
        self._initial_settings = self._settings()

    def is_steered(self):
        return self._settings() != self._initial_settings

    def advance(self, seconds):
        # An agent sets the governor before the speed, which is not a number in between.
        with contextlib.suppress(ValueError):
            self._tree.run(seconds, busy_share=0.1)

    def _settings(self):
        names = ("scaling_governor", "scaling_min_freq", "scaling_max_freq")
        return [(self._tree.policy(cpu) / name).read_text() for cpu in FREQS_KHZ for name in names]
