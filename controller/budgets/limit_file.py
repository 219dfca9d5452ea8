"""Reads a budget's `max_w_file`, on a thread, since a file on the network may hang."""

import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.files import MAX_SETTINGS_BYTES, decode_text, read_bytes
from joulepace.common.schema import as_text
from joulepace.controller.budgets.settings import MAX_W

# It is read twice in each of the budget's periods, so that no change waits for a whole one.
PERIOD_S = 0.5
# A writer empties the file before it fills it, so a failure counts only once it has lasted.
FAILURES_TO_REPORT = 3
HUNG_AFTER_S = 5.0

_WATTS = re.compile(
    r"\+?(?P<number>(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?)\s*(w|watts?)?", re.ASCII | re.IGNORECASE
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def parse_watts(text: str) -> float:
    """Return the one number in a file's text, or raise `InputError`."""
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    written = " ".join(filter(None, lines))
    if not written:
        raise InputError("it is empty")
    match = _WATTS.fullmatch(written)
    if match is None:
        raise InputError(
            f"it holds {as_text(written[:40])!r}, and must hold one number of watts, 0 or more"
        )
    if _THOUSANDS.fullmatch(match["number"]):
        raise InputError(
            f"the comma in {match['number']} may mark thousands or a fraction; write it without"
        )
    return min(float(match["number"].replace(",", ".")), MAX_W)


class LimitFile:
    """This keeps the last number that a file has held, and says when it cannot be read."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.path = path
        self.watts: float | None = None
        # This says why the last reading failed, or the first has not come.
        self.failure = self._hung = f"{path}: reading it does not end"
        self._clock = clock
        self._read_s = clock()
        self._failures = 0
        self._text = ""
        self._data = b""
        self._stop = threading.Event()

    @property
    def problem(self) -> str | None:
        """Return why the file cannot be read, if that has lasted."""
        if self._clock() - self._read_s > HUNG_AFTER_S:
            return self._hung
        return self.failure if self._failures >= FAILURES_TO_REPORT else None

    def start(self, wait_s: float = PERIOD_S) -> None:
        """Begin to follow the file, and wait briefly for the first reading."""
        has_read = threading.Event()
        threading.Thread(target=self._run, args=(has_read,), daemon=True).start()
        has_read.wait(wait_s)

    def stop(self) -> None:
        self._stop.set()

    def read(self) -> None:
        """Read the file once."""
        try:
            self.watts = self._read_watts()
            self._failures = 0
        except InputError as error:
            self.failure = str(error)
            self._failures += 1
        self._read_s = self._clock()

    def _read_watts(self) -> float:
        data = read_bytes(self.path, MAX_SETTINGS_BYTES)
        # Decoding may log a warning, which must not come twice a second.
        if data != self._data:
            self._text = decode_text(data, self.path)
            self._data = data
        try:
            return parse_watts(self._text)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def _run(self, has_read: threading.Event) -> None:
        self.read()
        has_read.set()
        while not self._stop.wait(PERIOD_S):
            self.read()
