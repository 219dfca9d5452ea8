"""Lets the user's functions and classes travel without the global variables that they name.

A function that cannot be imported, such as one from `__main__`, is *linked*: the receiver gives it
the globals of its module there. The variables travel apart, so all functions share one copy.
"""

import builtins
import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Container
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

# In a worker, these stand in for the globals of `__main__` and of modules that it has not imported.
STAND_INS: dict[str, dict[str, Any]] = {}
# A class that cannot be imported is known on both sides by a token, which the caller chooses.
SENT_CLASSES: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
RECEIVED_TOKENS: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


class _Script:
    """Names the globals of code that `exec`, a profiler or a debugger runs outside any module."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table = table


# A dict cannot be referred to weakly, so each of these is kept alive by its own table.
_SCRIPTS: "weakref.WeakValueDictionary[str, _Script]" = weakref.WeakValueDictionary()


class FunctionState(NamedTuple):
    """What a function holds beside its code and its globals."""

    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None
    attributes: dict[str, Any]
    # Each cell of its closure is a tuple of one value, or of none if the cell is empty.
    cells: list[tuple[Any, ...]]


def function_state(function: FunctionType) -> FunctionState:
    """Return what a function holds at present."""
    cells = [cell_contents(cell) for cell in function.__closure__ or ()]
    return FunctionState(function.__defaults__, function.__kwdefaults__, vars(function), cells)


def set_function_state(function: FunctionType, state: FunctionState) -> None:
    """Make a function hold what `function_state` returned."""
    function.__defaults__ = state.defaults
    function.__kwdefaults__ = state.keyword_defaults
    function.__dict__ = state.attributes
    for cell, contents in zip(function.__closure__ or (), state.cells, strict=True):
        if contents:
            cell.cell_contents = contents[0]


def cell_contents(cell: CellType) -> tuple[Any, ...]:
    """Return a tuple of the value in a closure's cell, which is empty if the cell is."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def globals_in_worker(module: str) -> dict[str, Any]:
    """Return the table that serves a worker as the globals of one of the caller's modules."""
    if module != "__main__" and module in sys.modules:
        return vars(sys.modules[module])
    name = module.partition("#")[0]
    return STAND_INS.setdefault(module, {"__name__": name, "__builtins__": builtins})


def globals_in_caller(module: str) -> dict[str, Any]:
    """Return the globals of one of this process's modules."""
    return _SCRIPTS[module].table if "#" in module else vars(sys.modules[module])


def is_script(module: str) -> bool:
    """Tell whether a name is that of globals which a worker cannot get by an import."""
    return module == "__main__" or "#" in module


def home_module(function: FunctionType, own_modules: Container[str]) -> str | None:
    """Return the name of the user's module whose globals a function has, if there is one."""
    table = function.__globals__
    name = str(table.get("__name__"))
    if getattr(sys.modules.get(name), "__dict__", None) is table:
        return name if name in own_modules else None
    # Libraries generate functions with globals of their own, as `namedtuple` does.
    if (name in sys.modules and name not in own_modules) or not table.get("__builtins__"):
        return None
    key = f"{name}#{id(table)}"
    if key not in _SCRIPTS:
        table["__joulepace__"] = _SCRIPTS[key] = _Script(table)
    return key


def reduce_linked(function: FunctionType, module: str) -> tuple[Any, ...]:
    """Take a function of that module apart for a pickle, and leave its globals out."""
    labels = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__")}
    labels["__doc__"] = function.__doc__
    arguments = _Globals(module), function.__globals__.get("__package__"), function.__code__, labels
    # The state comes second, since it may refer to the function itself.
    return _new_function, arguments, function_state(function), None, None, set_function_state


def is_imported(value: Any) -> bool:
    """Tell whether a function or class can be found by its name, and so travels as that alone."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if callable(value) and value.__module__ != "__main__":
            path = value.__qualname__.split(".")
            return functools.reduce(getattr, path, sys.modules[value.__module__]) is value
    return False


def is_wrapper(value: object) -> bool:
    """Tell whether a value stands for a function, as those of `lru_cache` and Numba do."""
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def find_definition(module: str, qualified_name: str) -> Any:
    """Import a function or class. Unlike `pickle`, this takes any name that `sys.modules` has."""
    return functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module))


def class_token(cls: type) -> str:
    """Return the token under which a worker may send this class back."""
    token = str(id(cls))
    SENT_CLASSES[token] = cls
    return token


def sent_class(token: str) -> type:
    """Return the class for which `class_token` gave this token."""
    return SENT_CLASSES[token]


class _Globals(NamedTuple):
    """This becomes a module's globals when it is unpickled."""

    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return globals_in_worker, (self.module,)


def _new_function(
    table: dict[str, Any], package: str | None, code: CodeType, labels: dict[str, Any]
) -> FunctionType:
    # A relative import within the function needs this.
    table.setdefault("__package__", package)
    function = FunctionType(code, table, closure=tuple(CellType() for _ in code.co_freevars))
    for name, label in labels.items():
        setattr(function, name, label)
    return function
