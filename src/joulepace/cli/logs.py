"""What a command writes to standard error stays plain text, and cannot fill a disk."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from joulepace.common.rate_limit import TokenBuckets

# For each statement in the code. The first is enough for a large fleet to join.
LINES_AT_ONCE = 2000
LINES_PER_S = 1.0
MAX_LETTERS = 10_000


def plain(text: str) -> str:
    """No terminal obeys it, and no part of it can pass for a line of its own."""
    lines = text[:MAX_LETTERS].split("\n")
    return "\n  ".join(
        "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        for line in lines
    )


class Throttle(logging.Filter):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self._clock = clock
        self._allowances = TokenBuckets(LINES_PER_S, LINES_AT_ONCE)
        self._left_out: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        statement = record.pathname, record.lineno
        if not self._allowances.spend(statement, 1, self._clock()):
            self._left_out[statement] += 1
            return False
        if count := self._left_out.pop(statement, 0):
            record.msg, record.args = f"{record.getMessage()} ({count} like it were left out)", ()
        return True


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    handler.addFilter(Throttle(time.monotonic))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
