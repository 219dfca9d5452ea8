"""Calls a loop's body, checks the rows that it returns, and joins them."""

from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject, PyObject_CallObject, PyObject_TypeCheck, PyTypeObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.string cimport memcmp, memcpy

from joulepace.worker.payloads._fast cimport mapping_of
from joulepace.worker.payloads.ndarray cimport (
    C_ORDER, OWNS_DATA, WRITEABLE, ArrayFields, fields, item_count
)

import itertools

import numpy as np

from joulepace.common.errors import InputError
from joulepace.worker.payloads._fast import Keywords
from joulepace.worker.payloads.mapped import WRITABLE_MAPPINGS

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT" (PyObject*)

cdef object ndarray = np.ndarray, empty = np.empty, keywords_type = Keywords
cdef frozenset SCALAR_TYPES = frozenset([bool, int, float, str, type(None), np.float64])
# Asking a dtype whether its items are plain bytes takes a while, so the last that was is kept.
cdef object last_plain_dtype = None


cdef check_array_layout():
    """Refuse a NumPy whose arrays are not laid out as `ndarray.pxd` says."""
    sample = empty((2, 3))
    cdef ArrayFields* seen = fields(sample)
    if (
        seen.ndim != 2
        or <size_t>seen.data != sample.__array_interface__["data"][0]
        or <object>seen.dtype is not sample.dtype
        or seen.flags != sample.flags.num
    ):
        raise ImportError(f"joulepace cannot read the arrays of NumPy {np.__version__}; upgrade it")


check_array_layout()


cdef inline bint is_array(object value):
    return PyObject_TypeCheck(value, <PyTypeObject*>ndarray)


cdef bint holds_array(object values) except -1:
    for value in values:
        if is_array(value):
            return True
    return False


cdef inline bint is_shared(object array) except -1:
    if fields(array).base == NULL:
        return False
    mapping = mapping_of(array)
    return mapping is not None and mapping in WRITABLE_MAPPINGS


cpdef object read_only(object value):
    if is_array(value):
        if not is_shared(value):
            value = value.view()
            fields(value).flags &= ~WRITEABLE
    elif type(value) is keywords_type:
        return keywords_type([(key, read_only(item)) for key, item in value.items()])
    elif type(value) is tuple and holds_array(value):
        return tuple([read_only(item) for item in value])
    elif type(value) is list and holds_array(value):
        return [read_only(item) for item in value]
    elif type(value) is dict and holds_array(value.values()):
        return {key: read_only(item) for key, item in value.items()}
    return value


cpdef tuple all_read_only(args):
    return tuple([read_only(arg) for arg in args])


cdef tuple freeze_unpacked(list values):
    """Do what `all_read_only` does, but without a view of any array that only this list holds."""
    cdef Py_ssize_t index
    for index in range(len(values)):
        if reference_count(PyList_GET_ITEM(values, index)) == 1 and is_array(values[index]):
            if not is_shared(values[index]):
                fields(values[index]).flags &= ~WRITEABLE
        else:
            values[index] = read_only(values[index])
    return tuple(values)


cdef bint has_own_memory(object array) except -1:
    """Tell whether nothing but this array refers to its data."""
    if type(array) is not ndarray:
        return False
    cdef ArrayFields* layout = fields(array)
    if not layout.flags & WRITEABLE:
        return False
    if layout.base == NULL:
        return layout.flags & OWNS_DATA != 0
    # The one reference to the base is this view's own.
    return reference_count(layout.base) == 1 and has_own_memory(<object>layout.base)


cdef object checked_rows(object rows, object start, object stop, bint is_fresh, bint may_share):
    """Check one column of a result, and copy it unless the body cannot reach it again."""
    cdef bint is_rows = isinstance(rows, list) or (is_array(rows) and fields(rows).ndim > 0)
    if not is_rows or len(rows) != <long long>stop - <long long>start:
        found = f"{len(rows)} rows" if is_rows else f"a value of type {type(rows).__name__}"
        raise InputError(
            f"the body returned {found} for [{start}, {stop}); it must return an array or a "
            f"list with one row for each of those {stop - start} indices, or a tuple or "
            "dict of them; for anything else, give the loop `reduce`"
        )
    if isinstance(rows, list):
        if is_fresh and type(rows) is list and not holds_array(rows):
            return rows
        return [row.copy() if is_array(row) else row for row in rows]
    if may_share or (is_fresh and has_own_memory(rows)):
        return rows
    return rows.copy()


cpdef object call_body(body, start, stop, tuple args, bint may_share=False):
    if args and type(args[-1]) is keywords_type:
        result = body(start, stop, *args[:-1], **args[-1])
    else:
        result = PyObject_CallObject(body, (start, stop) + args)
    return checked_result(result, start, stop, reference_count(<PyObject*>result) == 1, may_share)


cdef object checked_result(result, start, stop, bint is_fresh, bint may_share):
    """Check what a body has returned. It is fresh if the body has kept no reference to it."""
    if result is None:
        return None
    if isinstance(result, dict):
        return with_columns(
            result, [checked_rows(rows, start, stop, False, may_share) for rows in result.values()]
        )
    if not isinstance(result, tuple):
        return checked_rows(result, start, stop, is_fresh, may_share)
    cdef Py_ssize_t column
    cdef bint is_only_reference
    columns = []
    for column in range(len(result)):
        is_only_reference = is_fresh and reference_count(PyTuple_GET_ITEM(result, column)) == 1
        columns.append(checked_rows(result[column], start, stop, is_only_reference, may_share))
    return with_columns(result, columns)


cpdef object with_columns(like, list columns):
    if type(like) is tuple:
        return tuple(columns)
    if isinstance(like, dict):
        return dict(zip(like, columns))
    return like._make(columns) if hasattr(like, "_make") else tuple(columns)


cpdef bint have_same_bytes(rows, whole, Py_ssize_t offset) except -1:
    cdef Py_ssize_t index, row_bytes
    if type(rows) is tuple and type(whole) is tuple and len(rows) == len(whole):
        for index in range(len(rows)):
            if not have_same_bytes(rows[index], whole[index], offset):
                return False
        return True
    if type(rows) is list and type(whole) is list:
        for index in range(len(rows)):
            row, other = rows[index], whole[offset + index]
            if type(row) is not type(other) or type(row) not in SCALAR_TYPES or row != other:
                return False
        return True
    if type(rows) is not ndarray or not are_contiguous([rows, whole]):
        return False
    if not have_same_row_shape(fields(rows), fields(whole)):
        return False
    if not 0 <= offset <= fields(whole).shape[0] - fields(rows).shape[0] or not len(rows):
        return False
    row_bytes = item_count(fields(rows)) // fields(rows).shape[0] * <Py_ssize_t>rows.itemsize
    cdef char* theirs = fields(whole).data + offset * row_bytes
    return memcmp(fields(rows).data, theirs, fields(rows).shape[0] * row_bytes) == 0


cdef bint have_same_row_shape(ArrayFields* one, ArrayFields* other) noexcept:
    if one.ndim != other.ndim or one.ndim < 1:
        return False
    return memcmp(one.shape + 1, other.shape + 1, (one.ndim - 1) * sizeof(Py_ssize_t)) == 0


cdef bint have_same_form(list parts) except -1:
    first = parts[0]
    for part in parts:
        if is_array(part):
            if not is_array(first) or not have_same_row_shape(fields(part), fields(first)):
                return False
        elif type(part) is not type(first):
            return False
        elif isinstance(part, tuple) and len(part) != len(first):
            return False
        elif type(part) is dict and part.keys() != first.keys():
            return False
    return True


cpdef object join_rows(list parts):
    first = parts[0]
    if not have_same_form(parts):
        forms = " and ".join(sorted({describe_form(part) for part in parts})[:2])
        raise InputError(f"the body returned {forms}; it must return one form for every range")
    if first is None:
        return None
    if isinstance(first, tuple) or type(first) is dict:
        keys = first if type(first) is dict else range(len(first))
        return with_columns(first, [join_rows([part[key] for part in parts]) for key in keys])
    if type(first) is list:
        return list(itertools.chain.from_iterable(parts))
    if is_array(first) and are_contiguous(parts):
        return concatenate_contiguous(parts)
    for part in parts:
        # Plain concatenation would drop a mask without a word.
        if type(part) is not ndarray and isinstance(part, np.ma.MaskedArray):
            return np.ma.concatenate(parts)
    return np.concatenate(parts)


cdef bint are_contiguous(list parts) except -1:
    """Tell whether the arrays' bytes, one after the other, are those of the joined array."""
    global last_plain_dtype
    cdef PyObject* dtype = fields(parts[0]).dtype
    for part in parts:
        if type(part) is not ndarray or fields(part).dtype != dtype:
            return False
        if not fields(part).flags & C_ORDER:
            return False
    if <object>dtype is last_plain_dtype:
        return True
    if (<object>dtype).isbuiltin != 1 or (<object>dtype).hasobject:
        return False
    last_plain_dtype = <object>dtype
    return True


cdef object concatenate_contiguous(list parts):
    """Do what `np.concatenate` does, without the microseconds that it takes to begin."""
    first = parts[0]
    cdef Py_ssize_t size, count = 0, item_bytes = first.itemsize
    for part in parts:
        count += fields(part).shape[0]
    shape = count if fields(first).ndim == 1 else (count, *first.shape[1:])
    joined = empty(shape, <object>fields(first).dtype)
    cdef char* target = fields(joined).data
    for part in parts:
        size = item_count(fields(part)) * item_bytes
        memcpy(target, fields(part).data, size)
        target += size
    return joined


cdef str describe_form(object part):
    if is_array(part):
        return f"rows of shape {part.shape[1:]}"
    if isinstance(part, tuple):
        return f"a tuple of {len(part)}"
    if isinstance(part, dict):
        return f"a dict of {list(part)}"
    return "nothing" if part is None else f"a {type(part).__name__}"
