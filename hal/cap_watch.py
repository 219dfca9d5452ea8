"""Finds a cap on a frequency that keeps changing."""

# A cap that has not shown in this many looks, since less was asked, is taken to be gone.
MEMORY_LOOKS = 10
# A driver may round a frequency down by this much.
ROUNDING_SHARE = 0.02


class CapWatch:
    """Remembers a cap that shows only while more than the cap is asked for.

    A limit that was just written may not show yet, so one low reading is not believed.
    """

    def __init__(self) -> None:
        self._low_khz: int | None = None
        self._low_readings = 0
        self._looks_left = 0

    def observe(self, asked_khz: int, shown_khz: int) -> int | None:
        """Take one look at what was asked and what shows, and return the cap if there is one."""
        self._looks_left -= 1
        if shown_khz < (1 - ROUNDING_SHARE) * asked_khz:
            self._low_khz = shown_khz
            self._low_readings += 1
            self._looks_left = MEMORY_LOOKS
        elif self._low_khz and (shown_khz > self._low_khz or self._looks_left <= 0):
            self._low_khz = None
            self._low_readings = 0
        return self._low_khz if self._low_readings > 1 else None
