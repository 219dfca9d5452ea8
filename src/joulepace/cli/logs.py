"""Sets up logging, so that standard error holds only plain text and cannot fill a disk."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from joulepace.common.rate_limit import TokenBuckets

# Each logging statement in the code has these limits. The burst lets a large fleet join.
LINES_AT_ONCE = 2000
LINES_PER_S = 1.0
MAX_MESSAGE_CHARS = 10_000


def plain(text: str) -> str:
    """Make text safe to log: escape what a terminal would act on, and indent further lines.

    No part of a message can then pass for a log line of its own.
    """
    lines = text[:MAX_MESSAGE_CHARS].split("\n")
    return "\n  ".join(
        "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        for line in lines
    )


class Throttle(logging.Filter):
    """Limits the rate of each logging statement, and reports how many lines it left out."""

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self._clock = clock
        self._buckets = TokenBuckets(LINES_PER_S, LINES_AT_ONCE)
        self._left_out: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        statement = record.pathname, record.lineno
        if not self._buckets.spend(statement, 1, self._clock()):
            self._left_out[statement] += 1
            return False
        count = self._left_out.pop(statement, 0)
        if count:
            record.msg = f"{record.getMessage()} ({count} like it were left out)"
            record.args = ()
        return True


class _PlainFormatter(logging.Formatter):
    """Formats a record, with any traceback, and makes the whole of it `plain`."""

    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def start_logging() -> None:
    """Send log records of level INFO and above to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    handler.addFilter(Throttle(time.monotonic))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
