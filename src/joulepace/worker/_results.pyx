"""Calls a loop's body, checks the rows that it returns, and joins them."""

from cpython.object cimport PyObject, PyObject_CallObject, PyObject_TypeCheck, PyTypeObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.string cimport memcmp, memcpy

from joulepace.worker.payloads.ndarray cimport C_ORDER, OWNS_DATA, WRITEABLE, ArrayFields, fields, item_count

import itertools

import numpy as np

from joulepace.common.errors import InputError

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT" (PyObject*)

cdef object ndarray = np.ndarray, empty = np.empty


cdef inline bint is_array(object value):
    return PyObject_TypeCheck(value, <PyTypeObject*>ndarray)


cdef bint holds_array(object values) except -1:
    for each in values:
        if is_array(each):
            return True
    return False


cpdef object read_only(object value):
    if is_array(value):
        value = value.view()
        fields(value).flags &= ~WRITEABLE
    elif type(value) is tuple and holds_array(value):
        return tuple([read_only(each) for each in value])
    elif type(value) is list and holds_array(value):
        return [read_only(each) for each in value]
    elif type(value) is dict and holds_array(value.values()):
        return {key: read_only(each) for key, each in value.items()}
    return value


cpdef tuple all_read_only(args):
    return tuple([read_only(each) for each in args])


cdef bint has_own_memory(object array) except -1:
    """Whether nothing but this array leads to its data."""
    if type(array) is not ndarray:
        return False
    cdef ArrayFields* own = fields(array)
    if not own.flags & WRITEABLE:
        return False
    if own.base == NULL:
        return own.flags & OWNS_DATA != 0
    # The one reference is the view's.
    return references(own.base) == 1 and has_own_memory(<object>own.base)


cdef object owned(object rows, object start, object stop, bint is_fresh, bint may_share):
    cdef bint is_rows = isinstance(rows, list) or (is_array(rows) and fields(rows).ndim > 0)
    if not is_rows or len(rows) != <long long>stop - <long long>start:
        found = f"{len(rows)} rows" if is_rows else f"a value of type {type(rows).__name__}"
        raise InputError(
            f"the body returned {found} for [{start}, {stop}); it must return an array or a "
            f"list with one row for each of those {stop - start} indices, or a tuple of them"
        )
    if isinstance(rows, list):
        if is_fresh and type(rows) is list and not holds_array(rows):
            return rows
        return [row.copy() if is_array(row) else row for row in rows]
    return rows if may_share or (is_fresh and has_own_memory(rows)) else rows.copy()


cpdef object compute(body, start, stop, tuple args, bint may_share=False):
    result = PyObject_CallObject(body, (start, stop) + args)
    cdef bint is_fresh = references(<PyObject*>result) == 1
    if not isinstance(result, tuple):
        return owned(result, start, stop, is_fresh, may_share)
    cdef Py_ssize_t at
    cdef bint is_sole
    columns = []
    for at in range(len(result)):
        is_sole = is_fresh and references(PyTuple_GET_ITEM(result, at)) == 1
        columns.append(owned(result[at], start, stop, is_sole, may_share))
    return tuple(columns)


cdef bint have_like_rows(ArrayFields* one, ArrayFields* other) noexcept:
    if one.ndim != other.ndim or one.ndim < 1:
        return False
    return memcmp(one.shape + 1, other.shape + 1, (one.ndim - 1) * sizeof(Py_ssize_t)) == 0


cdef bint are_alike(list parts) except -1:
    first = parts[0]
    for part in parts:
        if is_array(part):
            if not is_array(first) or not have_like_rows(fields(part), fields(first)):
                return False
        elif type(part) is not type(first) or (type(part) is tuple and len(part) != len(first)):
            return False
    return True


cpdef object join(list parts):
    first = parts[0]
    if not are_alike(parts):
        forms = " and ".join(sorted({form_of(part) for part in parts})[:2])
        raise InputError(f"the body returned {forms}; it must return one form for every range")
    if type(first) is tuple:
        return tuple([join([part[at] for part in parts]) for at in range(len(first))])
    if type(first) is list:
        return list(itertools.chain.from_iterable(parts))
    if is_array(first) and are_blocks(parts):
        return joined_blocks(parts)
    for part in parts:
        # Plain concatenation would drop a mask without a word.
        if type(part) is not ndarray and isinstance(part, np.ma.MaskedArray):
            return np.ma.concatenate(parts)
    return np.concatenate(parts)


cdef bint are_blocks(list parts) except -1:
    """Whether the arrays' bytes, one after the other, are those of the whole."""
    cdef PyObject* dtype = fields(parts[0]).dtype
    for part in parts:
        if type(part) is not ndarray or fields(part).dtype != dtype:
            return False
        if not fields(part).flags & C_ORDER:
            return False
    return (<object>dtype).isbuiltin == 1 and not (<object>dtype).hasobject


cdef object joined_blocks(list parts):
    """As `np.concatenate`, which takes microseconds to begin."""
    first = parts[0]
    cdef Py_ssize_t size, count = 0, item_bytes = first.itemsize
    for part in parts:
        count += fields(part).shape[0]
    shape = count if fields(first).ndim == 1 else (count, *first.shape[1:])
    whole = empty(shape, <object>fields(first).dtype)
    cdef char* to = fields(whole).data
    for part in parts:
        size = item_count(fields(part)) * item_bytes
        memcpy(to, fields(part).data, size)
        to += size
    return whole


cdef str form_of(object part):
    if is_array(part):
        return f"rows of shape {part.shape[1:]}"
    return f"a tuple of {len(part)}" if isinstance(part, tuple) else "a list"
