"""Reads Hardkernel's `config.ini` as U-Boot's `ini` command does, and edits it line by line.

The boot script imports `[generic]`, and then `[overlay_X]` if `overlay_profile` is X. The last
value read wins. `configparser` would differ from U-Boot in case, quotes and comments, and would
not write the comments back.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from joulepace.common.errors import InputError
from joulepace.common.schema import Rule, suggest

GENERIC = "generic"
PROFILE = "overlay_profile"
OVERLAYS = "overlays"
# U-Boot's buffer holds 200 bytes, with the line's end and a NUL.
MAX_LINE_BYTES = 199

_OVERLAY_NAME = r"[\w+-][\w.+-]*"
_ANY_VALUE = Rule(
    "printable ASCII without quotes or semicolons", re.compile(r"[ !#-:<-~]*").fullmatch
)
_SPACE = " \t\r\n\v\f"


def _one_of(*words: str) -> Rule:
    return Rule(f"one of {', '.join(words)}", words.__contains__)


def _matching(expects: str, pattern: str) -> Rule:
    return Rule(expects, re.compile(pattern, re.ASCII).fullmatch)


KEYS = {
    "macaddr": _matching(
        "a unicast address, such as 00:1e:06:61:7a:40", r"(?i)[\da-f][02468ace](:[\da-f]{2}){5}"
    ),
    "ddr_freq": _one_of("633", "728", "825", "933"),
    "overlay_resize": _matching("a size, such as 16384", r"[1-9]\d{0,6}"),
    PROFILE: _ANY_VALUE,
    OVERLAYS: _matching(
        "names of overlays with spaces between them", rf"({_OVERLAY_NAME}( +{_OVERLAY_NAME})*)?"
    ),
    "vout": _one_of("hdmi", "dvi"),
    "HPD": _one_of("true", "false"),
    "cecenable": _one_of("true", "false"),
    "disable_vu7": _one_of("true", "false"),
    "videoconfig": _ANY_VALUE,
}


@dataclass(frozen=True)
class _Line:
    index: int
    section: str
    # This is None for a section's heading.
    key: str | None
    value: str = ""
    # The value, with its quotes, starts and ends at these columns.
    span: tuple[int, int] = (0, 0)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _printable(text: str) -> str:
    return _encoded(text).decode(errors="replace")


def _strip_comment(text: str) -> str:
    """Return `text` up to its comment, which starts at a semicolon that follows a space."""
    return re.split(f"(?<=[{_SPACE}]);", text, maxsplit=1)[0].rstrip(_SPACE)


class ConfigIni:
    """Holds the lines of a `config.ini`, so that an edit changes no other byte."""

    def __init__(self, data: bytes) -> None:
        """Raise `InputError` for a file whose settings U-Boot would not find."""
        # This keeps every byte, whatever the comments were written in.
        self._lines = re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))
        if re.search(rb"\r[^\r\n]", data) and b"\0" not in data:
            raise InputError("U-Boot cannot split it; save it with Unix or Windows line ends")
        if not any(line.section == GENERIC for line in self._parse()):
            raise InputError(f"U-Boot finds no [{GENERIC}] section in it; {_remedy(data)}")
        self._newline = "\r\n" if self._lines[0].endswith("\r\n") else "\n"

    def __bytes__(self) -> bytes:
        return _encoded("".join(self._lines))

    @property
    def settings(self) -> dict[str, str]:
        """Return the settings that the next boot will use."""
        return {_printable(key): _printable(line.value) for key, line in self._in_force().items()}

    @property
    def overlays(self) -> list[str]:
        """Return the names of the overlays that the next boot will load."""
        return re.findall(f"[^{_SPACE}]+", self.settings.get(OVERLAYS, ""))

    def warnings(self) -> Iterator[str]:
        """Yield a message for each line that U-Boot would ignore or misread."""
        understood = {line.index for line in self._parse()}
        for index, text in enumerate(self._lines):
            if len(_encoded(text)) > MAX_LINE_BYTES:
                yield f"line {index + 1} is too long for U-Boot; keep it under 198 characters"
            elif index not in understood and text.strip(_SPACE)[:1] not in ("", ";", "#"):
                yield f"line {index + 1} is neither KEY=VALUE nor a comment, so it does nothing"
        for key, line in self._in_force().items():
            if key in KEYS:
                problem = self._problem(key, line.value)
                if problem:
                    yield f"line {line.index + 1}: {problem}"
            elif hint := suggest(key, KEYS):
                yield f"line {line.index + 1}: {key!r:.200} is not a known key{hint}"

    def set(self, key: str, value: str, allow_new: bool = False) -> None:
        """Change the line that is in force, or add one to `[generic]`."""
        line = self._in_force().get(key)
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,48}", key):
            raise InputError(f"{key!r} is not a key; a key has letters, digits and _")
        if not (line or key in KEYS or allow_new):
            hint = suggest(key, [*KEYS, *self.settings])
            raise InputError(
                f"{key}: unknown key{hint}; the keys are {', '.join(KEYS)}. "
                "If your boot.ini reads this one, pass --force"
            )
        problem = self._problem(key, value)
        if problem:
            raise InputError(problem)
        if line and line.value == value:
            return
        if line:
            text = self._lines[line.index]
            start, end = line.span
        else:
            text = f"{key}={self._newline}"
            start = end = len(key) + 1
        # Without quotes, the comment after an empty value would become the value.
        needs_quotes = " " in value or (not value and text[end:].strip(_SPACE))
        if needs_quotes or text[start:end].startswith('"'):
            value = f'"{value}"'
        text = text[:start] + value + text[end:]
        if len(_encoded(text)) > MAX_LINE_BYTES:
            raise InputError(f"{key}: U-Boot cannot read so long a line; shorten it")
        if line:
            self._lines[line.index] = text
            return
        last = max(line.index for line in self._parse() if line.section == GENERIC)
        if not self._lines[last].endswith("\n"):
            self._lines[last] += self._newline
        self._lines.insert(last + 1, text)

    def add_overlay(self, name: str) -> None:
        """Add an overlay to the list in force, unless it is there."""
        name = _overlay_name(name)
        if name not in self.overlays:
            self.set(OVERLAYS, " ".join([*self.overlays, name]))

    def remove_overlay(self, name: str) -> None:
        """Remove an overlay from the list in force, if it is there."""
        name = _overlay_name(name)
        if name in self.overlays:
            self.set(OVERLAYS, " ".join(other for other in self.overlays if other != name))

    def _problem(self, key: str, value: str) -> str | None:
        rule = KEYS.get(key, _ANY_VALUE)
        if key == PROFILE:
            sections = {line.section for line in self._parse()}
            names = sorted(
                name.removeprefix("overlay_") for name in sections if name.startswith("overlay_")
            )
            rule = Rule(" or ".join(["empty", *names]), ["", *names].__contains__)
        if rule.holds(value):
            return None
        return f"{key}: {value!r:.200} is not valid; it must be {rule.expects}"

    def _in_force(self) -> dict[str, _Line]:
        """Return the line that decides each key's value."""
        lines = list(self._parse())
        found = {line.key: line for line in lines if line.key and line.section == GENERIC}
        profile = found[PROFILE].value if PROFILE in found else ""
        if profile:
            # The profile has been chosen by the time that its section is read.
            found |= {
                line.key: line
                for line in lines
                if line.key and line.key != PROFILE and line.section == f"overlay_{profile}"
            }
        return found

    def _parse(self) -> Iterator[_Line]:
        section = ""
        for index, text in enumerate(self._lines):
            code = _strip_comment(text)
            first = code.lstrip(_SPACE)[:1]
            separator = next((sign for sign in "=:" if sign in code), None)
            if first == "[" and "]" in code:
                section = code[code.index("[") + 1 : code.index("]")]
                yield _Line(index, section, None)
            elif first not in "[;#" and separator:
                key = code.partition(separator)[0]
                rest = text[len(key) + 1 :].lstrip(_SPACE)
                start = len(text) - len(rest) if rest else len(key) + 1
                value = _strip_comment(rest)
                span = (start, start + len(value))
                if value.startswith('"') and value.endswith('"'):
                    value = value[1:-1]
                yield _Line(index, section, key.strip(_SPACE), value, span)


def _overlay_name(name: str) -> str:
    if not re.fullmatch(_OVERLAY_NAME, name, re.ASCII):
        raise InputError(f"{name!r} is not an overlay's name; for overlays/NAME.dtbo, give NAME")
    return name.removesuffix(".dtbo")


def _remedy(data: bytes) -> str:
    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")) or b"\0" in data:
        return "save it as ASCII, or as UTF-8 without a byte-order mark"
    if data.lower().startswith(b"odroid"):
        return (
            "this is the boot script: pass the config.ini beside it, which images have since 2020"
        )
    return f"it needs the line [{GENERIC}], in lower case, above its settings"
