"""Parses the lines that Hardkernel's SmartPower meters send. It does no I/O."""

import functools
import operator
import re
from collections.abc import Callable

# One figure for each channel.
ChannelWatts = tuple[float, ...]

# The longest valid line has 82 bytes.
MAX_LINE_BYTES = 256

# Volts, amps, watts and watt-hours. The last advance only while a browser watches, so are not used.
_LINE_2 = re.compile(rb"\d{1,3}\.\d+,\d{1,3}\.\d+,(\d{1,3}\.\d+),\d+\.\d+")
# Millivolts, milliamps, milliwatts, on or off, and a status that was unpadded before firmware 1.6.
_CHANNEL = rb"\d{5},\d{4,5},(\d{5}),([01]),[0-9a-f]{1,2}"
# A clock and the supply's input come first. Checksums came with 1.7; until 2.2, zero was "100".
_LINE_3 = re.compile(
    rb"(\d{10},\d{5},\d{4,5},\d{5,6},[01],%s,%s,?)(?:(?<=,)([0-9a-f]{2}|100),([0-9a-f]{2}))?"
    % (_CHANNEL, _CHANNEL)
)


def parse_2(line: bytes) -> ChannelWatts | None:
    """Return the watts in a SmartPower 2's line, or None if it is damaged."""
    match = _LINE_2.fullmatch(line)
    return (float(match[1]),) if match else None


def parse_3(line: bytes) -> ChannelWatts | None:
    """Return the watts of both channels in a SmartPower 3's line, or None if it is damaged."""
    match = _LINE_3.fullmatch(line)
    if not match:
        return None
    body, first_mw, first_on, second_mw, second_on, negated_sum, parity = match.groups()
    if parity and (
        (sum(body) + int(negated_sum, 16)) % 256
        or functools.reduce(operator.xor, body) != int(parity, 16)
    ):
        return None
    first_w = int(first_mw) / 1000 if first_on == b"1" else 0.0
    second_w = int(second_mw) / 1000 if second_on == b"1" else 0.0
    return first_w, second_w


PARSERS: dict[str, Callable[[bytes], ChannelWatts | None]] = {
    "smartpower2": parse_2,
    "smartpower3": parse_3,
}


class Decoder:
    """Turns a meter's bytes, however they are cut, into readings.

    Banners, menus and damaged lines are skipped.
    """

    def __init__(self, model: str) -> None:
        self._parse = PARSERS[model]
        self._rest = b""

    def feed(self, data: bytes) -> list[ChannelWatts]:
        """Take in more bytes, and return the readings of the lines that they complete."""
        *lines, rest = (self._rest + data).split(b"\n")
        # What is kept of an overlong line is still too long to parse.
        self._rest = rest[: MAX_LINE_BYTES + 1]
        # Firmware before 1.8 ends with LF CR, which leaves the CR to the next line.
        stripped = (line.strip(b"\r\0 ") for line in lines if len(line) <= MAX_LINE_BYTES)
        return [reading for line in stripped if (reading := self._parse(line))]
