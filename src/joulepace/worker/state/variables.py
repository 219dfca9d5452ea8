"""Says where a variable of the user's program is, in a way that holds in every process."""

import enum
import functools
import sys
from argparse import Namespace
from collections.abc import Container
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from joulepace.worker.payloads import definitions

# An object is split into parts only within these limits.
MAX_PATH_LENGTH = 4
MAX_PARTS = 200


class Missing(enum.Enum):
    """The type of `MISSING`."""

    MISSING = enum.auto()


# This is the value of a variable that is not set.
MISSING = Missing.MISSING


class Address(NamedTuple):
    """The place of one variable, such as `settings.DT` or `model.Model.order`."""

    # This is "" for the body itself, and for a class that cannot be imported.
    module: str
    # These attributes lead there from the module. For such a class, its token is the only one.
    path: tuple[str, ...]
    # If true, the variable is what the function or class at that place holds, and not the place.
    is_inside: bool = False

    def __str__(self) -> str:
        return ".".join(
            self.path if definitions.is_script(self.module) else (self.module, *self.path)
        )

    @property
    def is_importable(self) -> bool:
        """Whether a worker can get a value of its own for it, by an import."""
        return bool(self.module) and not definitions.is_script(self.module)

    def child(self, name: str) -> "Address":
        """Return the address of one attribute of the value at this address."""
        return Address(self.module, (*self.path, name))


BODY = Address("", ("body",))


def attribute(owner: object, name: str) -> Any:
    """Return an attribute without running a descriptor or loading a lazy module, or `MISSING`."""
    table = table_of(owner)
    if name in table or isinstance(owner, type | ModuleType | dict):
        return table.get(name, MISSING)
    return getattr(owner, name, MISSING)


def table_of(owner: object) -> dict[str, Any]:
    """Return the table of an object's attributes. A dict's items count as its attributes."""
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


def parts_of(address: Address, value: Any, own_modules: Container[str]) -> dict[str, Any] | None:
    """Return the table of an object whose parts can be variables of their own, or else None."""
    kind, table = type(value), table_of(value)
    is_plain = kind in (dict, SimpleNamespace, Namespace) or kind.__module__ in own_modules
    if not is_plain or isinstance(value, type) or address.is_inside:
        return None
    fits = len(address.path) < MAX_PATH_LENGTH and len(table) <= MAX_PARTS
    has_table = isinstance(value, dict) or hasattr(value, "__dict__")
    return table if fits and has_table and all(type(key) is str for key in table) else None


def with_parts(address: Address, value: Any, own_modules: Container[str]) -> dict[Address, Any]:
    """Return a variable and all of its parts, by their addresses."""
    found = {address: value}
    for name, part in (parts_of(address, value, own_modules) or {}).items():
        found |= with_parts(address.child(name), part, own_modules)
    return found


def find(table: dict[str, Any], path: tuple[str, ...]) -> Any:
    """Return the value at the end of a path from a module's globals, or `MISSING`."""
    value = table.get(path[0], MISSING)
    for name in path[1:]:
        value = attribute(value, name)
    return value


def contents(address: Address, value: Any) -> Any:
    """Return what travels for a variable, given the value at its place."""
    if not address.is_inside:
        return value
    if isinstance(value, type):
        return value, class_attributes(value)
    return definitions.function_state(value) if type(value) is FunctionType else MISSING


def class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes of a class that its author has written, or a program may have set."""
    is_enum = isinstance(cls, enum.EnumType)
    return {
        name: value
        for name, value in vars(cls).items()
        if is_method(value) or not (is_enum or _is_machinery(name, value))
    }


def is_method(value: object) -> bool:
    """Tell whether an attribute of a class holds code."""
    kinds = FunctionType, staticmethod, classmethod, property
    decorators = functools.cached_property, functools.singledispatchmethod
    return isinstance(value, (*kinds, *decorators)) or definitions.is_wrapper(value)


def read_in_worker(address: Address) -> Any:
    """Return the value at a place in a module, as a body in this worker would see it."""
    return find(definitions.globals_in_worker(address.module), address.path)


def write_in_worker(address: Address, value: Any) -> None:
    """Set a variable in this worker to the `contents` that it has in the caller."""
    if not address.module:
        _fill_class(address.path[0], *value)
    elif address.is_inside:
        function = read_in_worker(address)
        if type(function) is FunctionType:
            definitions.set_function_state(function, value)
    elif len(address.path) == 1:
        _write_global(address.module, address.path[0], value)
    else:
        owner, name = read_in_worker(Address(address.module, address.path[:-1])), address.path[-1]
        if not isinstance(owner, type):
            _write_entry({} if owner is MISSING else table_of(owner), name, value)
        elif value is not MISSING:
            type.__setattr__(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


def is_imported_here(module: str) -> bool:
    """Tell whether this worker has a module of its own under the name of one of the caller's."""
    return module != "__main__" and module in sys.modules


def _write_global(module: str, name: str, value: object) -> None:
    # Functions that came before the module was imported go on using its stand-in.
    table = definitions.globals_in_worker(module)
    tables = [definitions.STAND_INS.get(module, table)]
    if is_imported_here(module):
        tables = [each for each in (*tables, table) if each is not table or name[:2] != "__"]
    for each in tables:
        _write_entry(each, name, value)


def _write_entry(table: dict[str, Any], name: str, value: object) -> None:
    if value is MISSING:
        table.pop(name, None)
        return
    old = table.get(name)
    if type(old) is type(value) and _is_users_with_getstate(type(old)):
        # What such an object leaves out of its pickle, as a lock, this worker has in its own.
        for key, part in getattr(old, "__dict__", {}).items():
            vars(value).setdefault(key, part)
    table[name] = value


def _is_users_with_getstate(cls: type) -> bool:
    """Tell whether a class chooses what to pickle, and is not one whose state may be a cache."""
    code = getattr(cls.__getstate__, "__code__", None)
    return code is not None and "-packages/" not in code.co_filename


def _fill_class(token: str, cls: type, attributes: dict[str, Any]) -> None:
    definitions.RECEIVED_TOKENS[cls] = token
    for name in class_attributes(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        type.__setattr__(cls, name, value)


def _is_machinery(name: str, value: object) -> bool:
    is_slot = type(value).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
    return is_slot or name.startswith(("__", "_abc_"))
