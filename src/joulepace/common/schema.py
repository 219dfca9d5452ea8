"""Turns untrusted data into typed dataclasses, or says which key is wrong and what would be right.

A dataclass is its own schema. Fields may be bool, int, float, str, bytes, `Literal`,
`tuple[X, ...]`, `dict[str, X]`, `X | None`, another dataclass, or a union of dataclasses told
apart by their `kind`. `Annotated` adds a `Rule` or `OneOf`. A check that spans fields raises
`FieldError` from `__post_init__`.
"""

import contextlib
import dataclasses
import difflib
import functools
import math
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from joulepace.common.errors import InputError

T = TypeVar("T")

# What a message can carry.
_LEAST_INT, _MOST_INT = -(1 << 63), (1 << 64) - 1


class FieldError(InputError):
    """A wrong value, with the path of keys that leads to it."""

    def __init__(self, problem: str, *path: str) -> None:
        super().__init__(problem, *path)
        self.problem = problem
        self.path = path

    def under(self, key: str) -> "FieldError":
        return FieldError(self.problem, key, *self.path)

    def __str__(self) -> str:
        key = ".".join(as_text(each[:80]) for each in self.path).replace(".[", "[")
        return f"{key}: {self.problem}" if key else self.problem


@dataclass(frozen=True)
class Rule:
    """Narrows a type. `expects` completes the sentence "it must be ..."."""

    expects: str
    holds: Callable[[Any], object]


@dataclass(frozen=True)
class OneOf:
    """Narrows `str` to some lower-case names, which may be written in any letter case."""

    names: tuple[str, ...]


def whole(low: int, high: int) -> Rule:
    return Rule(f"a whole number from {low} to {high}", lambda value: low <= value <= high)


def between(low: float, high: float) -> Rule:
    return Rule(f"a number from {low:g} to {high:g}", lambda value: low <= value <= high)


Positive = Annotated[float, Rule("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Rule("a number, 0 or more", lambda value: value >= 0)]
Share = Annotated[float, between(0, 1)]
# Names end up in file names, HAProxy commands and terminals, so they are kept plain.
Name = Annotated[
    str,
    Rule(
        "a name of up to 64 letters, digits and . _ : - that starts with a letter, digit or _",
        re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,63}").fullmatch,
    ),
]
Text = Annotated[
    str, Rule("up to 2000 printable characters", lambda s: len(s) <= 2000 and s.isprintable())
]


def as_text(value: object) -> str:
    """Fit anything into a `Text` field."""
    return "".join(each if each.isprintable() else " " for each in str(value)[:2000])


def parse(cls: type[T], data: object, *, ignore_unknown: bool = False) -> T:
    """Build `cls` from `data`, or raise `FieldError`."""
    result: T = _reader(typing.cast(Any, cls), ignore_unknown).read(data)
    return result


def check(key: str, hint: Any, value: object) -> Any:
    """Check one argument against a type hint, naming it `key` in the error."""
    return _at(key, _reader(hint, False), value)


def suggest(word: object, names: Iterable[str]) -> str:
    """` (did you mean "x"?)` if one of `names` is close to `word`, else nothing."""
    if not isinstance(word, str):
        return ""
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word[:80].lower(), by_lower, n=1)
    return f' (did you mean "{by_lower[close[0]]}"?)' if close else ""


class _Reader(NamedTuple):
    expects: str
    read: Callable[[object], Any]


def _wrong(value: object, expects: str, hint: str = "") -> FieldError:
    if isinstance(value, str) and "number" in expects and re.fullmatch(r"-?[0-9.]+", value):
        hint = " (write it without quotes)"
    try:
        shown = reprlib.repr(value)
    except ValueError:
        # Python does not print a number with thousands of digits.
        shown = "so long a number"
    return FieldError(f"{shown} is not valid{hint}; it must be {expects}")


def _at(key: str, reader: _Reader, value: object) -> Any:
    try:
        return reader.read(value)
    except FieldError as error:
        raise error.under(key) from None


@functools.cache
def _reader(hint: Any, lenient: bool) -> _Reader:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        rule = args[-1]
        if isinstance(rule, OneOf):
            return _choice(rule.names)
        return _ruled(_reader(args[0], lenient), rule)
    if origin is Literal:
        return _choice(args)
    if origin is tuple:
        return _sequence(_reader(args[0], lenient))
    if origin is dict:
        return _mapping(_reader(args[0], lenient), _reader(args[1], lenient))
    if origin in (types.UnionType, typing.Union):
        members = [arg for arg in args if arg is not types.NoneType]
        one = _reader(members[0], lenient) if len(members) == 1 else _kinds(members, lenient)
        if len(members) == len(args):
            return one
        read = one.read
        return _Reader(one.expects, lambda value: None if value is None else read(value))
    if dataclasses.is_dataclass(hint):
        return _table(hint, lenient)
    return _SCALARS[hint]


def _exactly(cls: type, expects: str) -> _Reader:
    def read(value: object) -> object:
        if not isinstance(value, cls):
            raise _wrong(value, expects)
        return value

    return _Reader(expects, read)


def _read_float(value: object) -> float:
    # The usual type comes first, here and below: asking an abstract class is slow.
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, float | Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if math.isfinite(value):
                return float(value)
    raise _wrong(value, "a number")


def _read_int(value: object) -> int:
    if type(value) is int and _LEAST_INT <= value <= _MOST_INT:
        return value
    # People write 1e4 for a count.
    if isinstance(value, bool) or not (
        isinstance(value, int | Integral) or (isinstance(value, float) and value.is_integer())
    ):
        raise _wrong(value, "a whole number")
    if not _LEAST_INT <= int(value) <= _MOST_INT:
        raise _wrong(value, "a whole number of up to 64 bits")
    return int(value)


_SCALARS: dict[type, _Reader] = {
    bool: _exactly(bool, "true or false"),
    str: _exactly(str, "text in quotes"),
    bytes: _exactly(bytes, "bytes"),
    object: _exactly(object, "anything"),
    float: _Reader("a number", _read_float),
    int: _Reader("a whole number", _read_int),
}


def _ruled(inner: _Reader, rule: Rule) -> _Reader:
    read_inner, holds = inner.read, rule.holds

    def read(value: object) -> object:
        try:
            result = read_inner(value)
        except FieldError as error:
            if error.path:
                raise
            raise _wrong(value, rule.expects) from None
        if not holds(result):
            raise _wrong(value, rule.expects)
        return result

    return _Reader(rule.expects, read)


def _choice(names: tuple[str, ...]) -> _Reader:
    expects = "one of " + ", ".join(names)

    def read(value: object) -> str:
        if isinstance(value, str) and value.lower() in names:
            return value.lower()
        raise _wrong(value, expects, suggest(value, names))

    return _Reader(expects, read)


def _sequence(item: _Reader) -> _Reader:
    expects = f"a list, each item {item.expects}"

    def label(index: int, value: object) -> str:
        name = value.get("name") if isinstance(value, dict) else None
        return f"[{name[:64]}]" if isinstance(name, str) and name else f"[#{index + 1}]"

    def read(value: object) -> tuple[object, ...]:
        if type(value) is not list and not isinstance(value, list | tuple):
            hint = " (a list of tables has [[double brackets]])" if isinstance(value, dict) else ""
            raise _wrong(value, expects, hint)
        found: list[object] = []
        for each in value:
            try:
                found.append(item.read(each))
            except FieldError as error:
                raise error.under(label(len(found), each)) from None
        return tuple(found)

    return _Reader(expects, read)


def _mapping(key: _Reader, item: _Reader) -> _Reader:
    def read(value: object) -> dict[object, object]:
        if not isinstance(value, Mapping):
            raise _wrong(value, "a table")
        return {key.read(name): _at(str(name), item, each) for name, each in value.items()}

    return _Reader("a table", read)


def _table(cls: Any, lenient: bool) -> _Reader:
    hints = typing.get_type_hints(cls, include_extras=True)
    # `metadata={"key": ...}` names a key that cannot be an attribute, such as `lambda`.
    fields = {
        field.metadata.get("key", field.name): (field, _reader(hints[field.name], lenient))
        for field in dataclasses.fields(cls)
    }
    keys = ", ".join(fields)
    expects = f"a table with the keys {keys}"

    def hint(key: object) -> str:
        for name, inner in hints.items():
            tables = (inner, *typing.get_args(inner))
            if any(key in getattr(each, "__dataclass_fields__", ()) for each in tables):
                return f" (it belongs in the table {name})"
        return suggest(key, fields)

    def read(value: object) -> object:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise _wrong(value, expects)
        if not lenient:
            for key in value:
                if key not in fields:
                    problem = f"unknown key{hint(key)}; the keys here are {keys}"
                    raise FieldError(problem, str(key))
        found = {}
        for key, (field, reader) in fields.items():
            if key in value:
                try:
                    found[field.name] = reader.read(value[key])
                except FieldError as error:
                    raise error.under(key) from None
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise FieldError(f"missing; it must be {reader.expects}", key)
        return cls(**found)

    return _Reader(expects, read)


def _kinds(members: list[Any], lenient: bool) -> _Reader:
    tables = {member.kind: _reader(member, lenient) for member in members}
    kind = _choice(tuple(tables))
    expects = f"a table whose kind is {kind.expects}"

    def read(value: object) -> object:
        if not isinstance(value, Mapping):
            raise _wrong(value, expects)
        if "kind" not in value:
            raise FieldError(f"missing; it must be {kind.expects}", "kind")
        rest = {key: each for key, each in value.items() if key != "kind"}
        return tables[_at("kind", kind, value["kind"])].read(rest)

    return _Reader(expects, read)
