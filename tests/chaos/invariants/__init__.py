"""What must hold. Each is judged from hardware, HAProxy, files and `status`, never from inside."""

from collections import Counter


class ViolationError(Exception):
    pass


def require(holds, invariant, otherwise):
    if not holds:
        raise ViolationError(f"{invariant}: {otherwise}")


class Invariant:
    name = ""

    def __init__(self, rack):
        self.rack = rack
        # How often it was put to the test, and the slowest that the product was.
        self.counts = Counter()
        self.longest_s = Counter()

    def on_tick(self, step_s):
        """`step_s` leaves out time in which the whole machine stood still."""

    def on_status(self, seen):
        """The controller has answered."""

    def on_metrics(self, text):
        """So has its web server."""

    def on_servers(self, seen):
        """HAProxy has answered."""

    def on_exit(self, host):
        """A host's process has ended, and has not been started again."""

    def on_news(self, program, news):
        """A loop program has printed a line."""

    def require(self, holds, otherwise):
        require(holds, self.name, otherwise)

    def took(self, what, seconds):
        self.longest_s[what] = max(self.longest_s[what], seconds)


class Stopwatch:
    """Runs while there are causes. It starts again when one ends, which may let a message in."""

    def __init__(self):
        self.seconds = 0.0
        self._causes = set()

    def run(self, causes, step_s):
        goes_on = self._causes and self._causes <= causes
        self.seconds = self.seconds + step_s if goes_on else 0.0
        self._causes = causes
        return self.seconds
