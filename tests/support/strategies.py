"""Hypothesis strategies: sound values for our schemas, and the ways in which input goes wrong."""

import copy
import dataclasses
import functools
import json
import os
import string
import types
import typing

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from joulepace.common.schema import FieldError, OneOf

# EXAMPLES=5000 makes a long search of it.
searching = settings(
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
)

EDGES = (0, 1, -1, 2, 0.5, -0.0, 1e-320, 1e15, 1e308, 2**31, 2**63, 2**64 - 1, True, "", "1")
WORDS = ("\x1b[2J", "a\nb", "a; b", "$(id)", "../x", "~nobody-at-all/x", "[:::]:1", "x" * 300, "٣")
scalars = st.one_of(
    st.sampled_from(EDGES),
    st.sampled_from(WORDS),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(max_size=12),
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.lists(st.tuples(st.text(), inner), max_size=2).map(dict)
    ),
    max_leaves=4,
)
names = st.builds(
    str.__add__,
    st.sampled_from("aZ0_"),
    st.text(string.ascii_letters + string.digits + "_.:-", max_size=8),
)
keys = st.text(string.ascii_letters, min_size=40, max_size=40).map(str.lower)

_PLAIN = {
    bool: st.booleans(),
    bytes: st.binary(max_size=8),
    int: st.integers(1, 3) | st.integers(0, 1024) | st.integers(0, 2**62),
    float: st.floats(0.01, 1) | st.floats(0, 1e15),
    str: names | st.text(max_size=8),
}
_BY_RULE = {
    "a cgroup's": st.from_regex(r"/?[a-z]{1,6}(/[a-z]{1,6}\.slice)?", fullmatch=True),
    "a key in Z85": keys,
    "a run's": st.text("0123456789abcdef", min_size=8, max_size=8),
}


@functools.cache
def sound(hint):
    """Return a strategy for the values that the schema `hint` allows."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        rule = args[-1]
        if isinstance(rule, OneOf):
            return st.sampled_from(rule.names)
        is_list = typing.get_origin(args[0]) is tuple and not rule.holds(())
        inner = _tuples(typing.get_args(args[0])[0], least=1) if is_list else sound(args[0])
        special = (
            strategy for start, strategy in _BY_RULE.items() if rule.expects.startswith(start)
        )
        # Given `len` itself, hypothesis would rewrite the list's bounds, and then reject them.
        return next(special, inner).filter(lambda value: rule.holds(value))
    if origin is typing.Literal:
        return st.sampled_from(args)
    if origin is tuple:
        return _tuples(args[0], least=0)
    if origin is dict:
        return st.lists(st.tuples(*map(sound, args)), max_size=2).map(dict)
    if origin in (types.UnionType, typing.Union):
        return st.one_of(map(sound, args))
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        fields = {field.name: sound(hints[field.name]) for field in dataclasses.fields(hint)}
        return st.fixed_dictionaries(fields).map(functools.partial(_build, hint))
    return st.none() if hint is types.NoneType else _PLAIN[hint]


def _tuples(hint, least):
    return st.lists(sound(hint), min_size=least, max_size=3).map(tuple)


def _build(cls, fields):
    try:
        return cls(**fields)
    except FieldError as error:
        # A rule that spans fields seldom holds by chance, and always does for a default.
        return cls(**{key: value for key, value in fields.items() if key != error.path[0]})


def _positions(tree):
    """Yield the container and the key of every value in nested dicts and lists."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from _positions(value)


@st.composite
def altered(draw, tree, replacements=values):
    """Copy nested dicts and lists, with one value replaced, dropped, doubled or misnamed."""
    tree = copy.deepcopy(tree)
    positions = list(_positions(tree))
    parent, key = positions[draw(st.integers(0, len(positions) - 1))]
    how = draw(st.sampled_from(["replace"] * 4 + ["drop", "add"]))
    if how == "replace":
        parent[key] = draw(replacements)
    elif how == "drop":
        del parent[key]
    elif isinstance(parent, list):
        parent.append(parent[key])
    else:
        parent[draw(st.sampled_from(WORDS))] = parent[key]
    return tree


NOISE = (b"9" * 5000, b"-", b"\0", b"\n", b"\r", b'"', b",", b" ", b"\xff", b"\x1b[2J", b"e999")


@st.composite
def damaged(draw, data):
    """Return the bytes with a piece cut out, put in or both."""
    start = draw(st.integers(0, len(data)))
    cut = draw(st.integers(0, 8) | st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4) | st.sampled_from(NOISE)) + data[start + cut :]


def as_toml(table):
    """Return a dict as the text of a TOML file."""
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items())


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def is_clear(error):
    """Return whether an error's message is short and safe to print."""
    return len(str(error)) < 2500 and str(error).isprintable()
