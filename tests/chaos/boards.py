"""The two kinds of board, seen from their hardware's side.

Each has the `options` that make an agent use it. `max_w` bounds its power, and `least_w` bounds it
once all is shed. `is_steered` tells whether a lease has changed its frequency settings, and
`advance` lets it run lightly loaded.
"""

import contextlib

from joulepace import board_configs
from joulepace.hal.mock import mock_clusters

from support.sysfs import FREQS_KHZ, RAILS_UW, Tree, put


class MockBoard:
    """A mock Odroid XU3 or Raspberry Pi 4."""

    # The XU3's model gives 6.6 W at rest, and little more under the load that it gets here.
    max_w = 9.0

    def __init__(self, state_dir, make="odroid-xu3"):
        self.options = ["--mock", make]
        spec = board_configs.load(make)
        self.least_w = spec.base_w + 1.0
        self._clusters = mock_clusters(spec, state_dir)
        self.advance(0.0)

    def is_steered(self):
        return any(cluster.save() != {"request_khz": "0"} for cluster in self._clusters)

    def advance(self, seconds):
        self._clusters[-1].add_work(0.1 * seconds)


class TreeBoard:
    """A board of ordinary files. Its sensors are constant, so its energy is known closely."""

    max_w = least_w = sum(RAILS_UW.values()) / 1e6

    def __init__(self, root, pins_limits, has_budget):
        self.options = ["--root", root]
        self.sensors = root / "sys/class/hwmon"
        self._tree = Tree(root)
        if pins_limits:
            for first_cpu in FREQS_KHZ:
                put(self._tree.policy(first_cpu) / "scaling_driver", "intel_pstate")
        self._names = ["scaling_governor", "scaling_min_freq"]
        # A budget's ceiling is meant to outlast a lease.
        if not has_budget:
            self._names.append("scaling_max_freq")
        self._initial_settings = self._settings()

    def is_steered(self):
        return self._settings() != self._initial_settings

    def advance(self, seconds):
        # An agent sets the governor before the speed, which is not a number in between.
        with contextlib.suppress(ValueError):
            self._tree.run(seconds, busy_share=0.1)

    def _settings(self):
        policies = map(self._tree.policy, FREQS_KHZ)
        return [(policy / name).read_text() for policy in policies for name in self._names]
