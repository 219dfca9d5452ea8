"""Takes dataclasses, named tuples and the like apart into data, for `safe`.

The caller uses only a class that it has already, and runs none of that class's code to fill it in.
"""

import collections
import dataclasses
import enum
import sys
import types
from typing import Any

from joulepace.worker.payloads import definitions


def is_record_class(cls: object) -> bool:
    """Tell whether the objects of a class are nothing but the data in them."""
    if not isinstance(cls, type) or hasattr(cls, "__del__"):
        return False
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    if issubclass(cls, dict):
        return not issubclass(cls, collections.defaultdict)
    return dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum | types.SimpleNamespace)


def to_parts(value: Any) -> list[Any]:
    """Return the name of a record's class, its items and its attributes."""
    cls = type(value)
    name = definitions.RECEIVED_TOKENS.get(cls) or [cls.__module__, cls.__qualname__]
    if isinstance(value, enum.Enum):
        return [name, value.name, {}]
    items = list(value) if isinstance(value, tuple) else None
    if isinstance(value, dict):
        items = [[key, item] for key, item in value.items()]
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return [name, items, attributes]


def from_parts(parts: list[Any]) -> Any:
    """Put together what `to_parts` took apart."""
    name, items, attributes = parts
    cls = _find_class(name)
    value: Any
    if issubclass(cls, enum.Enum):
        return cls.__members__[items]
    if issubclass(cls, tuple):
        value = tuple.__new__(cls, items)
    elif issubclass(cls, dict):
        base = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
        value = base.__new__(cls)
        for key, item in items:
            base.__setitem__(value, key, item)
    else:
        value = (
            types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        ).__new__(cls)
    for attribute, item in attributes.items():
        member = getattr(cls, attribute, None)
        if isinstance(member, types.MemberDescriptorType):
            member.__set__(value, item)
        else:
            vars(value)[attribute] = item
    return value


def _find_class(name: str | list[str]) -> Any:
    found: Any
    if isinstance(name, str):
        found = definitions.SENT_CLASSES.get(name)
    else:
        module, qualified_name = name
        found = sys.modules.get(module)
        for part in qualified_name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
    if not is_record_class(found):
        described = name if isinstance(name, str) else ".".join(name)
        raise ValueError(f"import {described} in this program too, or use allow_pickle=True")
    return found
