"""What must always hold. Each invariant is judged from hardware, HAProxy, files and `status`."""

from collections import Counter


class ViolationError(Exception):
    """An invariant does not hold."""


def require(holds, invariant, message):
    """Raise `ViolationError` for the named invariant, unless `holds`."""
    if not holds:
        raise ViolationError(f"{invariant}: {message}")


class Invariant:
    """A property that is checked throughout a run, which calls these methods as it observes."""

    name = ""

    def __init__(self, rack):
        self.rack = rack
        # For the summary, these keep how often each thing was checked, and its longest time.
        self.counts = Counter()
        self.longest_s = Counter()

    def on_tick(self, step_s):
        """Let `step_s` pass, which leaves out time in which the whole machine stood still."""

    def on_status(self, reading):
        """Check a `StatusReading` from the controller."""

    def on_metrics(self, text):
        """Check the text of the controller's /metrics."""

    def on_servers(self, servers):
        """Check HAProxy's servers, which are given by their service and node."""

    def on_power_off(self, host):
        """Check a node that has just been told to power off, before it shuts down."""

    def on_exit(self, host):
        """Check a host whose process has ended, before it is started again."""

    def on_output(self, program, record):
        """Check a line of JSON that a loop program has printed."""

    def require(self, holds, message):
        require(holds, self.name, message)

    def record_time(self, what, seconds):
        """Keep the longest time that `what` has taken."""
        self.longest_s[what] = max(self.longest_s[what], seconds)


class Stopwatch:
    """Times how long a set of causes has lasted.

    It starts again when any of them ends, since a message may get through at that moment.
    """

    def __init__(self):
        self.seconds = 0.0
        self._causes = set()

    def run(self, causes, step_s):
        """Let `step_s` pass with these causes, and return the seconds so far."""
        goes_on = self._causes and self._causes <= causes
        self.seconds = self.seconds + step_s if goes_on else 0.0
        self._causes = causes
        return self.seconds
