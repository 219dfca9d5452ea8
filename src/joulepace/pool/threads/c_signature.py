"""Reads the signature of a C function that is given as a body, and lays out its arguments.

It may come from ctypes, from Numba's `cfunc`, or from Cython or SciPy as a capsule.
"""

import ctypes
import enum
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from joulepace.common.errors import InputError

# These are the sizes of `Frame` in `_calls.pyx`.
FRAME_WORDS = 24
FRAME_FLOATS = 8
WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
# On these machines, integers and floats fill two separate lists of registers, each in its order.
_HAS_KNOWN_LAYOUT = bool(
    re.match(r"(x86_64|aarch64)-|arm-.*hf", sysconfig.get_config_var("MULTIARCH") or "")
    or re.match(r"(x86_64|aarch64)-", sysconfig.get_config_var("HOST_GNU_TYPE") or "")
)
# This is ctypes' flag for a function from `PyDLL`.
_NEEDS_GIL = 4
# Each of these C types has the NumPy code that follows it. Other names, as `int32`, are NumPy's.
_DTYPE_CODES = {
    "char": "b",
    "signed char": "b",
    "unsigned char": "B",
    "short": "h",
    "unsigned short": "H",
    "int": "i",
    "unsigned int": "I",
    "long": "l",
    "unsigned long": "L",
    "long long": "q",
    "PY_LONG_LONG": "q",
    "unsigned PY_LONG_LONG": "Q",
    "Py_ssize": "p",
    "ptrdiff": "p",
    "size": "P",
    "float": "f",
    "double": "d",
    "float_complex": "F",
    "double_complex": "D",
}


class Kind(enum.IntEnum):
    """How a value is passed."""

    VOID = 0
    INTEGER = 1
    DOUBLE = 2
    FLOAT = 3
    POINTER = 4


class CType(NamedTuple):
    """The type of one parameter, or of the result."""

    kind: Kind
    size: int = WORD_BYTES
    # An integer lies between these.
    low: int = 0
    high: int = 0
    # A pointer may need an array of this type, that is writable, or that suits NumPy's `ndpointer`.
    dtype: Any = None
    is_written: bool = False
    ndpointer: Any = None


class _UnsupportedError(Exception):
    """A signature has something that a frame cannot hold."""


@dataclass(frozen=True)
class CSignature:
    """Describes a function `body(start, stop, ...)`, and checks the arguments that it is given."""

    name: str
    address: int
    # This keeps the function's code loaded.
    owner: object
    result: CType
    parameters: Sequence[CType]
    # This has the place of each parameter in a frame, in bytes.
    offsets: Sequence[int]

    def check_array(self, index: int, array: Any) -> bool:
        """Raise `InputError` unless an array suits. Return whether its shape does not matter."""
        wanted = self.parameters[index]
        needs_fortran = wanted.ndpointer and (wanted.ndpointer._flags_ or 0) & 2
        if wanted.dtype is not None and array.dtype != wanted.dtype:
            raise self._error(index, f"an array of {wanted.dtype}, not of {array.dtype}")
        if not (array.flags.aligned and (array.flags.c_contiguous or needs_fortran)):
            raise self._error(index, "a contiguous array; make one with np.ascontiguousarray")
        if wanted.is_written and not array.flags.writeable:
            raise self._error(index, "a writable array, or else declare the pointer as const")
        if wanted.ndpointer is None:
            return True
        try:
            wanted.ndpointer.from_param(array)
        except TypeError as error:
            raise self._error(index, f"what its ndpointer says: {error}") from None
        return wanted.ndpointer._shape_ is None

    def mismatch(self, index: int, value: object) -> InputError:
        """Make the error for a value that is of the wrong type, or out of range."""
        wanted = self.parameters[index]
        names = {
            Kind.POINTER: "an array",
            Kind.INTEGER: f"a whole number from {wanted.low} to {wanted.high}",
        }
        return self._error(index, f"{names.get(wanted.kind, 'a number')}, not {value!r:.40}")

    def _error(self, index: int, requirement: str) -> InputError:
        return InputError(
            f"parameter {index + 1} of the C function {self.name} takes {requirement}"
        )


def read_signature(body: Any) -> CSignature | None:
    """Return the signature of a C function, or None if the body is to be called as it is."""
    if type(body).__name__ == "LowLevelCallable":
        body = tuple.__getitem__(body, 0)
    if is_capsule(body):
        return _read_capsule(body)
    function: Any = body.ctypes if type(body).__module__ == "numba.core.ccallback" else body
    if not hasattr(type(function), "_flags_") or not hasattr(function, "argtypes"):
        return None
    name = getattr(body, "__name__", "loop")
    if function.argtypes is None:
        raise InputError(f"set {name}.argtypes, and its restype, which is None for void")
    if function.errcheck or function._flags_ & _NEEDS_GIL:
        return None
    try:
        types = [_from_ctypes(each) for each in (function.restype, *function.argtypes)]
        return _lay_out(name, address_of(function), body, types)
    except _UnsupportedError:
        return None


def taking_arrays(body: Any) -> Any:
    """Let a function that ctypes has to call take arrays for pointers. Leave any other alone."""
    if not hasattr(type(body), "_flags_") or not getattr(body, "argtypes", None):
        return body

    def converted(argument: Any, ctype: Any) -> Any:
        if not (isinstance(argument, np.ndarray) and issubclass(ctype, ctypes._Pointer)):
            return argument
        if argument.dtype != np.dtype(ctype._type_) or not argument.flags.c_contiguous:
            raise InputError(f"the C function takes a contiguous array of {np.dtype(ctype._type_)}")
        return argument.ctypes.data_as(ctype)

    def call(*args: Any) -> Any:
        return body(*map(converted, args, body.argtypes), *args[len(body.argtypes) :])

    call.__name__ = getattr(body, "__name__", "loop")
    return call


def is_capsule(body: object) -> bool:
    """Tell whether a body is a bare pointer to a function, which Python cannot call."""
    return type(body).__name__ in ("PyCapsule", "LowLevelCallable")


def address_of(pointer: Any) -> int:
    """Return the address in a pointer of ctypes, or that of an array or a structure."""
    if isinstance(pointer, int | str | bytes):
        raise TypeError
    if isinstance(pointer, ctypes.Structure):
        return ctypes.addressof(pointer)
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _read_capsule(capsule: object) -> CSignature:
    def python_api(name: str, *types: Any) -> Any:
        return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))

    text = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule) or b""
    get_pointer = python_api(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    names = re.split(r"[(,]", text.decode().removesuffix(")"))
    try:
        return _lay_out(
            "body", get_pointer(capsule, text or None), capsule, list(map(_from_name, names))
        )
    except _UnsupportedError as error:
        raise InputError(
            f"the C function `{text.decode()}` cannot be a body, because of {error}; "
            "give it only numbers and pointers to numbers, or wrap it in a `def`"
        ) from None


def _from_ctypes(ctype: Any) -> CType:
    if ctype is None:
        return CType(Kind.VOID)
    if hasattr(ctype, "_dtype_"):
        return CType(Kind.POINTER, dtype=ctype._dtype_, ndpointer=ctype)
    if ctype is ctypes.c_void_p:
        return CType(Kind.POINTER)
    inner = getattr(ctype, "_type_", None)
    if isinstance(inner, type) and issubclass(ctype, ctypes._Pointer):
        return CType(Kind.POINTER, dtype=np.dtype(inner))
    if inner not in tuple("?bBhHiIlLqQfd"):
        raise _UnsupportedError
    return _scalar(np.dtype(inner))


def _from_name(text: str) -> CType:
    """Read a type as Cython spells it, such as `__pyx_t_5numpy_float64_t const *`."""
    name = re.sub(r"\bconst\b|\*|__pyx_t_(\d+numpy_)?|_t\b", "", text).strip()
    pointers = text.count("*")
    if name == "void" and pointers <= 1:
        return CType(Kind.POINTER if pointers else Kind.VOID)
    is_known = name in _DTYPE_CODES or re.fullmatch(r"(u?int|float|complex)\d+|u?intp", name)
    if not is_known or pointers > 1:
        raise _UnsupportedError(f"its type `{text.strip()}`")
    dtype = np.dtype(_DTYPE_CODES.get(name, name))
    if pointers:
        return CType(Kind.POINTER, dtype=dtype, is_written="const" not in text)
    return _scalar(dtype)


def _scalar(dtype: Any) -> CType:
    if dtype.char in "fd":
        return CType(Kind.DOUBLE if dtype.char == "d" else Kind.FLOAT, dtype.itemsize)
    if dtype.kind == "b":
        return CType(Kind.INTEGER, 1, 0, 1)
    if dtype.kind not in "iu":
        raise _UnsupportedError(f"its type {dtype}")
    limits = np.iinfo(dtype)
    return CType(Kind.INTEGER, dtype.itemsize, limits.min, min(limits.max, 2**63 - 1))


def _lay_out(name: str, address: int, owner: object, types: Sequence[CType]) -> CSignature:
    """Give each parameter the place in a frame from which it reaches its register or stack slot."""
    result, *parameters = types
    if [parameter.kind for parameter in parameters[:2]] != [Kind.INTEGER] * 2:
        raise InputError("a C function that is a body must begin with two integers: start and stop")
    if not (result.kind in (Kind.VOID, Kind.DOUBLE) or (result.low and result.size >= 4)):
        raise _UnsupportedError("its result, which must be void, double, int or int64")
    if not _HAS_KNOWN_LAYOUT:
        raise _UnsupportedError("this kind of processor")
    floats_offset = FRAME_WORDS * WORD_BYTES
    free_words = list(range(0, floats_offset, WORD_BYTES))
    free_floats = list(range(floats_offset, floats_offset + 8 * FRAME_FLOATS, WORD_BYTES))
    offsets = []
    for parameter in parameters:
        is_float = parameter.kind in (Kind.DOUBLE, Kind.FLOAT)
        free = free_floats if is_float else free_words
        size = max(parameter.size, WORD_BYTES)
        offset = next((offset for offset in free if offset % size == 0), None)
        if offset is None:
            raise _UnsupportedError("the number of its parameters")
        # On 32-bit ARM, a later float fills the gap before a double, but no integer fills one.
        free[:] = [
            other for other in free if other >= offset + size or (is_float and other < offset)
        ]
        offsets.append(offset)
    return CSignature(name, address, owner, result, parameters, offsets)
