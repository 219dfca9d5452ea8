"""Pickles the things that scientific scripts keep at hand, and that have no pickle of their own."""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from joulepace.worker.payloads.definitions import is_imported

_CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_C_FUNCTION = ctypes._CFuncPtr  # type: ignore[attr-defined]
# NumPy seeds a generator with 128 random bits if it is given no seed. People type fewer.
_MIN_UNSEEDED_ENTROPY = 1 << 96

Reduced = tuple[Any, ...]


def reduce_instance(value: Any) -> Reduced | None:
    """Take a value apart for a pickle, or return None if it is of none of these kinds."""
    kind = type(value)
    if kind is _CACHED_FUNCTION and not is_imported(value):
        # The function comes second, since it may call its own cache through a closure.
        return _new_cache, (value.cache_parameters(),), value.__wrapped__, None, None, _fill_cache
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if isinstance(value, ctypes.CDLL):
        functions = {name: _c_types(f) for name, f in vars(value).items() if is_c_function(f)}
        return _load_library, (kind, value._name, functions)
    if is_c_function(value) and value._objects and hasattr(value, "__name__"):
        (library,) = value._objects.values()
        return _find_c_function, (library, value.__name__, _c_types(value))
    if kind.__module__ == "numba.typed.typedlist":
        return _typed_list, (kind, value._dtype, list(value))
    if kind.__module__ == "numba.typed.typeddict":
        types = value._dict_type.key_type, value._dict_type.value_type
        return kind.empty, types, None, None, iter(value.items())
    if _is_unseeded(value):
        # Copies would all draw the same numbers, and a new one is as good as the caller's.
        return _new_generator, (type(value.bit_generator),)
    return None


def reduce_class(cls: Any) -> Reduced | None:
    """Take apart one of the classes that ctypes makes at run time, or else return None."""
    if hasattr(cls, "_dtype_") and issubclass(cls, ctypes.c_void_p):
        return np.ctypeslib.ndpointer, (cls._dtype_, cls._ndim_, cls._shape_, cls._flags_)
    if issubclass(cls, ctypes._Pointer):
        return ctypes.POINTER, (cls._type_,)
    return None


def is_dispatcher(value: object) -> bool:
    """Tell whether a value is a function of `functools.singledispatch`."""
    return type(value) is FunctionType and value.__code__ is _DISPATCHER_CODE


def reduce_dispatcher(function: Any) -> Reduced:
    """Take such a function apart, with all that has been registered with it."""
    return (
        functools.singledispatch,
        (function.__wrapped__,),
        dict(function.registry),
        None,
        None,
        _register,
    )


def reduce_array_subclass(array: Any) -> Reduced:
    """Take apart an array of the user's own class, whose attributes NumPy would drop."""
    return (
        np.ndarray.view,
        (np.asarray(array), type(array)),
        vars(array),
        None,
        None,
        _set_attributes,
    )


def is_c_function(value: object) -> bool:
    """Tell whether a value is a function of a library that ctypes has loaded."""
    return isinstance(value, _C_FUNCTION)


def _register(function: Any, registry: dict[type, Any]) -> None:
    for cls, implementation in registry.items():
        function.register(cls, implementation)


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _is_unseeded(value: Any) -> bool:
    # NumPy loads its random module only when a program asks for it.
    if type(value) is not getattr(sys.modules.get("numpy.random"), "Generator", None):
        return False
    entropy = getattr(value.bit_generator._seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= _MIN_UNSEEDED_ENTROPY


def _new_generator(bit_generator: Callable[[], Any]) -> Any:
    return np.random.Generator(bit_generator())


def _new_cache(parameters: dict[str, Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached = functools.lru_cache(**parameters)(call)
    return cached


def _fill_cache(cached: Any, function: Any) -> None:
    functools.update_wrapper(cached, function)


def _c_types(function: Any) -> dict[str, Any]:
    types = {name: getattr(function, name) for name in ("argtypes", "errcheck")}
    return {name: value for name, value in types.items() if value} | {"restype": function.restype}


def _load_library(kind: type, path: str, functions: dict[str, dict[str, Any]]) -> Any:
    library = kind(path)
    for name, types in functions.items():
        setattr(library, name, _find_c_function(library, name, types))
    return library


def _find_c_function(library: Any, name: str, types: dict[str, Any]) -> Any:
    function = library[name]
    for attribute, value in types.items():
        setattr(function, attribute, value)
    return function


def _typed_list(kind: Any, item_type: object, items: list[object]) -> Any:
    # Its `extend`, which a pickle would use, warns of a list from Python.
    typed = kind.empty_list(item_type)
    for item in items:
        typed.append(item)
    return typed
