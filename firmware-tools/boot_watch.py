"""Follows what a booting board prints, and decides when to press Enter. It does no I/O."""

import math
import re

# Hardkernel's U-Boot stops only for two carriage returns. Any other stops for the first.
STOP_KEYS = b"\r\r"
PRESS_PERIOD_S = 0.1
# This is bounded, so that a banner in some log on the screen cannot set off endless typing.
PRESS_FOR_S = 20.0

# With no boot delay the keys must be waiting already, so they are pressed at the banner. They
# are pressed only once there, since nobody empties the UART's small buffer until the countdown.
_LOADER = re.compile(rb"[\r\n]U-Boot 20\d\d\.\d\d|(to stop autoboot)")
_KERNEL = re.compile(rb"Starting kernel")
_PROMPT = re.compile(rb"[\r\n](=>|U-Boot>|[\w.()-]+( \([\w -]+\))? #) \Z")
_NOT_TEXT = re.compile(rb"[^\b\t\n\r\x1b -~]")
_TAIL_BYTES = 256
# At a wrong baud rate, about half of all bytes are not text.
_MAX_NOISE_SHARE = 0.3
_MIN_BYTES_TO_JUDGE = 32


class BootWatch:
    """Watches a console's output for the text `until`, or with `stop` interrupts U-Boot."""

    def __init__(self, stop: bool, until: bytes | None) -> None:
        self.received_bytes = 0
        self.prompt: str | None = None
        self.has_found = False
        # This is set if the kernel started although we had pressed the keys.
        self.has_missed = False
        self._stop = stop
        self._until = until
        self._noise_bytes = 0
        self._tail = b"\n"
        self._loader_seen_s = -math.inf
        self._press_due_s = math.inf
        self._press_period_s = math.inf

    @property
    def is_finished(self) -> bool:
        """Return whether there is nothing left to wait for."""
        return bool(self.prompt or self.has_found or self.has_missed)

    @property
    def is_noise(self) -> bool:
        """Return whether the output looks as it does at a wrong baud rate."""
        if self.received_bytes < _MIN_BYTES_TO_JUDGE:
            return False
        return self._noise_bytes > _MAX_NOISE_SHARE * self.received_bytes

    def on_bytes(self, data: bytes, now_s: float) -> bytes:
        """Take in the board's output, and return what to send to it.

        Call it with no data too, as time passes.
        """
        self.received_bytes += len(data)
        self._noise_bytes += len(_NOT_TEXT.findall(data))
        text = self._tail + data
        old_length = len(self._tail)
        self._tail = text[-_TAIL_BYTES - len(self._until or b"") :]
        if self._until and self._until in text:
            self.has_found = True
        if not self._stop:
            return b""
        loader_end = 0
        for match in _LOADER.finditer(text):
            loader_end = match.end()
            if loader_end > old_length:
                self._loader_seen_s = self._press_due_s = now_s
                is_countdown = match[1] is not None
                self._press_period_s = PRESS_PERIOD_S if is_countdown else math.inf
        if now_s - self._loader_seen_s > PRESS_FOR_S:
            return b""
        if _KERNEL.search(text, loader_end):
            self.has_missed = True
        elif prompt := _PROMPT.search(text):
            self.prompt = prompt[1].decode()
        elif now_s >= self._press_due_s:
            self._press_due_s = now_s + self._press_period_s
            return STOP_KEYS
        return b""
