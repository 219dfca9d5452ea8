"""The three ways in which a thread enters a body: by the interpreter, as C, or as Numba's code.

`_calls.pyi` documents what Python code uses.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int32_t, int64_t, intptr_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from joulepace.pool.threads._team cimport LINE_PAIR_BYTES, Team, BodyCall
from joulepace.worker.bodies._results cimport call_body, checked_result, join_rows
from joulepace.worker.payloads.ndarray cimport ArrayFields, fields

import contextvars
import ctypes
import operator

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.threads import c_signature, numba_entry
from joulepace.worker.bodies.blocks import BlockBody
from joulepace.worker.payloads._fast import Keywords

# Where `c_signature.py` lays out arguments, any C function takes its numbers from the same
# registers and stack slots as one with this signature would, and ignores the others.
cdef extern from *:
    """
    typedef struct { intptr_t words[24]; double floats[8]; } Frame;
    #define SIX(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5]
    #define SIX_OF(type) type, type, type, type, type, type
    #define CALL_WITH_FRAME(type, function, frame) \\
        ((type (*)(SIX_OF(double), double, double, SIX_OF(intptr_t), SIX_OF(intptr_t), \\
                   SIX_OF(intptr_t), SIX_OF(intptr_t)))(function))( \\
            SIX((frame)->floats, 0), (frame)->floats[6], (frame)->floats[7], \\
            SIX((frame)->words, 0), SIX((frame)->words, 6), SIX((frame)->words, 12), \\
            SIX((frame)->words, 18))
    #define call_for_int64(function, frame) CALL_WITH_FRAME(int64_t, function, frame)
    #define call_for_double(function, frame) CALL_WITH_FRAME(double, function, frame)
    """
    ctypedef struct Frame:
        pass
    int64_t call_for_int64(void* function, const Frame* frame) nogil
    double call_for_double(void* function, const Frame* frame) nogil

cdef extern from *:
    """
    static void raise_pending_error(void) {}
    #if PY_VERSION_HEX >= 0x030C0000
    #define has_pending_error() (PyGILState_GetThisThreadState()->current_exception != NULL)
    #else
    #define has_pending_error() (PyGILState_GetThisThreadState()->curexc_type != NULL)
    #endif
    """
    # This needs no GIL, since only this thread sets its own exception.
    bint has_pending_error() nogil
    # Cython itself looks for an exception after each call of this.
    void raise_pending_error() except *

cdef enum:
    MAX_PARAMETERS = 40
    # A value follows its `ValueHeader` at this offset, and entries are multiples of it.
    VALUE_OFFSET = 32

# These are the values of `c_signature.Kind`.
cdef enum:
    VOID, INTEGER, DOUBLE, FLOAT, POINTER

cdef object ndarray = np.ndarray, keywords_type = Keywords, by_start = operator.itemgetter(0)
cdef object ctypes_scalar = ctypes._SimpleCData
cdef bint has_errstate_per_thread = np.__version__.startswith("1.")


cdef note_range(error, long long start, long long stop):
    if isinstance(error, Exception):
        error.add_note(f"in a thread of the pool, on iterations [{start}, {stop})")
    return start, error


@cython.final
cdef class InterpretedCall(BodyCall):
    """Takes the GIL for each piece, and calls the body in a copy of the caller's context."""

    cdef object _body, _errstate
    cdef tuple _args, _layout
    cdef list _contexts, _parts

    cdef execute(self, Team team, tuple args, layout):
        cdef Py_ssize_t slot
        self._args = args
        self._layout = layout
        self._parts = []
        # NumPy's error state and the precision of decimals are in the context.
        for slot in range(team.size):
            self._contexts[slot] = contextvars.copy_context()
        self._errstate = np.geterr() if has_errstate_per_thread else None
        try:
            team.run(self)
            self.raise_first_error()
            self._parts.sort(key=by_start)
            return join_rows([rows for _, rows in self._parts])
        finally:
            if not team.is_closed:
                self._args = self._parts = None

    cdef bint run(self, Py_ssize_t slot, long long start, long long stop) noexcept nogil:
        return self._run(slot, start, stop)

    cdef bint _run(self, Py_ssize_t slot, long long start, long long stop) noexcept with gil:
        try:
            context = self._contexts[slot]
            if context is None:
                rows = call_body(self._body, start, stop, self._args)
            else:
                if self._errstate is not None:
                    np.seterr(**self._errstate)
                rows = context.run(call_in_context, self._body, start, stop, self._args)
            self._parts.append((start, rows))
            return True
        except BaseException as error:
            if self._layout is not None:
                start, stop = start * self._layout[1], min(stop * self._layout[1], self._layout[0])
            self.errors.append(note_range(error, start, stop))
            return False


def call_in_context(body, start, stop, tuple args):
    return call_body(body, start, stop, args)


cdef BodyCall interpreted_call(body, Py_ssize_t slots):
    cdef InterpretedCall call = InterpretedCall.__new__(InterpretedCall)
    call._body = body
    call._contexts = [None] * slots
    call.uses_interpreter = call.may_be_abandoned = True
    return call


cdef struct ValueHeader:
    long long start, stop
    bint has_failed

# This holds what the body has returned in one thread, as native values.
cdef struct ValueLog:
    char* entries
    size_t size, capacity
    bint is_out_of_memory
    char after[LINE_PAIR_BYTES]


cdef class NativeCall(BodyCall):
    """Enters machine code, and keeps its return values as they are until the call is over."""

    cdef ValueLog* _logs
    cdef Py_ssize_t _slots
    cdef size_t _entry_bytes
    cdef bint _has_values
    # In a loop with `reduce`, each iteration stands for a block of this many of the user's.
    cdef long long _block_size, _user_n

    def __cinit__(self, body, Py_ssize_t slots):
        self._logs = <ValueLog*>calloc(slots, sizeof(ValueLog))
        if not self._logs:
            raise MemoryError
        self._slots = slots

    def __dealloc__(self):
        cdef Py_ssize_t slot
        for slot in range(self._slots):
            free(self._logs[slot].entries)
        free(self._logs)

    cdef bint enter(self, long long start, long long stop, void* value) noexcept nogil:
        """Call the body, which stores its result or else its failure in `value`."""
        return False

    cdef box(self, void* value):
        """Turn a native value into a Python object, which takes over what that refers to."""

    cdef void _prepare(self, layout, bint has_values, size_t value_bytes) except *:
        cdef long long block_size = 0, user_n = 0
        if layout is not None:
            user_n, block_size = layout[0], layout[1]
        cdef size_t entry_bytes = (value_bytes // VALUE_OFFSET + 2) * VALUE_OFFSET
        # Even an unchanged value would take the line away from the other threads' caches.
        if block_size != self._block_size or user_n != self._user_n:
            self._block_size, self._user_n = block_size, user_n
        if entry_bytes != self._entry_bytes or has_values != self._has_values:
            self._entry_bytes, self._has_values = entry_bytes, has_values

    cdef bint run(self, Py_ssize_t slot, long long start, long long stop) noexcept nogil:
        cdef long long block, first, size = self._block_size
        if not size:
            return self._run_range(self._logs + slot, start, stop)
        for block in range(start, stop):
            first = block * size
            if not self._run_range(self._logs + slot, first, min(first + size, self._user_n)):
                return False
        return True

    cdef bint _run_range(self, ValueLog* log, long long start, long long stop) noexcept nogil:
        cdef void* grown
        if log.size + self._entry_bytes > log.capacity:
            grown = realloc(log.entries, 2 * log.capacity + 8 * self._entry_bytes)
            if not grown:
                log.is_out_of_memory = True
                return False
            log.entries = <char*>grown
            log.capacity = 2 * log.capacity + 8 * self._entry_bytes
        cdef char* entry = log.entries + log.size
        cdef bint succeeded = self.enter(start, stop, entry + VALUE_OFFSET)
        if not succeeded:
            self._take_python_error(start, stop)
        if self._has_values or not succeeded:
            (<ValueHeader*>entry)[0] = [start, stop, not succeeded]
            log.size += self._entry_bytes
        return succeeded

    cdef void _take_python_error(self, long long start, long long stop) noexcept with gil:
        """Keep an exception that Cython, or Numba in object mode, has left in this thread."""
        try:
            raise_pending_error()
        except BaseException as error:
            self.errors.append(note_range(error, start, stop))

    cdef list _take_values(self, ValueHeader** first_failure):
        """Empty the logs. Return the start, the stop and the result of each range, in order."""
        cdef list values = []
        cdef ValueLog* log
        cdef ValueHeader* header
        cdef Py_ssize_t slot
        cdef size_t offset, size
        for slot in range(self._slots):
            log = self._logs + slot
            if log.is_out_of_memory:
                log.is_out_of_memory = False
                self.errors.append((0, MemoryError()))
            if not log.size:
                continue
            offset, size, log.size = 0, log.size, 0
            while offset < size:
                header = <ValueHeader*>(log.entries + offset)
                offset += self._entry_bytes
                if not header.has_failed:
                    value = self.box(<char*>header + VALUE_OFFSET)
                    values.append((header.start, header.stop, value))
                elif first_failure[0] == NULL or header.start < first_failure[0].start:
                    first_failure[0] = header
        if len(values) > 1:
            values.sort(key=by_start)
        return values

    cdef _joined(self, list values, long long blocks):
        if self._block_size:
            return [(value,) for _, _, value in values] if values else [(None,)] * blocks
        if not values:
            return None
        return join_rows(
            [checked_result(value, start, stop, False, True) for start, stop, value in values]
        )


cdef struct CParameter:
    int kind, offset, size
    long long low, high
    # An array like the last one that was accepted needs no checks.
    PyObject* dtype
    int ndim, flags


cdef inline bint is_like_last(const CParameter* last, const ArrayFields* array) noexcept:
    return array.dtype == last.dtype and array.ndim == last.ndim and array.flags == last.flags


@cython.final
cdef class CFunction:
    cdef readonly object __name__
    cdef readonly bint has_result
    cdef object _signature
    cdef void* _address
    cdef CParameter _parameters[MAX_PARAMETERS]
    cdef Py_ssize_t _count
    cdef int _result_kind, _result_bytes
    # This keeps alive the dtypes that the parameters point to.
    cdef list _dtypes

    def __init__(self, signature):
        cdef Py_ssize_t index
        self._signature = signature
        self.__name__ = signature.name
        self._address = <void*><size_t>signature.address
        self._count = len(signature.parameters)
        self.has_result = signature.result.kind != VOID
        self._dtypes = [None] * self._count
        self._result_kind, self._result_bytes = signature.result.kind, signature.result.size
        for index, parameter in enumerate(signature.parameters):
            self._parameters[index] = CParameter(
                parameter.kind, signature.offsets[index], max(parameter.size, <object>4),
                parameter.low, parameter.high, NULL, 0, 0,
            )

    def __call__(self, start, stop, *args):
        cdef Frame frame
        cdef int64_t value = 0
        self.fill(&frame, stop, args)
        cdef long long first = start, last = stop
        with nogil:
            self.enter(frame, first, last, &value)
        raise_pending_error()
        PyErr_CheckSignals()
        return self.box(&value)

    cdef fill(self, Frame* frame, n, tuple args):
        """Check the arguments for ranges that end by `n`, and put them into a frame."""
        cdef Py_ssize_t index
        if len(args) + 2 != self._count or (args and type(args[-1]) is keywords_type):
            raise InputError(
                f"{self.__name__} is a C function, which takes {self._count - 2} arguments after "
                "start and stop, and none by keyword"
            )
        memset(frame, 0, sizeof(Frame))
        self._put(frame, 0, n)
        self._put(frame, 1, n)
        for index in range(2, self._count):
            self._put(frame, index, args[index - 2])

    cdef _put(self, Frame* frame, Py_ssize_t index, value):
        cdef CParameter* parameter = self._parameters + index
        cdef char* target = <char*>frame + parameter.offset
        cdef ArrayFields* array
        cdef long long whole
        if parameter.kind == POINTER and value is None:
            return
        if parameter.kind == POINTER and PyObject_TypeCheck(value, <PyTypeObject*>ndarray):
            array = fields(value)
            if not is_like_last(parameter, array) and self._signature.check_array(index, value):
                self._dtypes[index] = <object>array.dtype
                parameter.dtype = array.dtype
                parameter.ndim, parameter.flags = array.ndim, array.flags
            (<char**>target)[0] = array.data
            return
        try:
            if parameter.kind != POINTER and PyObject_TypeCheck(value, <PyTypeObject*>ctypes_scalar):
                value = value.value
            if parameter.kind == POINTER:
                (<size_t*>target)[0] = c_signature.address_of(value)
            elif parameter.kind == DOUBLE:
                (<double*>target)[0] = value
            elif parameter.kind == FLOAT:
                (<float*>target)[0] = value
            else:
                whole = value if type(value) is int else operator.index(value)
                if not parameter.low <= whole <= parameter.high:
                    raise OverflowError
                put_integer(frame, parameter, whole)
        except (TypeError, OverflowError, ctypes.ArgumentError):
            raise self._signature.mismatch(index, value) from None

    cdef void enter(self, Frame frame, long long start, long long stop, void* value) noexcept nogil:
        put_integer(&frame, self._parameters, start)
        put_integer(&frame, self._parameters + 1, stop)
        if self._result_kind == DOUBLE:
            (<double*>value)[0] = call_for_double(self._address, &frame)
        else:
            (<int64_t*>value)[0] = call_for_int64(self._address, &frame)

    cdef box(self, void* value):
        if self._result_kind == INTEGER:
            return (<int64_t*>value)[0] if self._result_bytes == 8 else (<int32_t*>value)[0]
        return (<double*>value)[0] if self._result_kind == DOUBLE else <object>None


cdef inline void put_integer(
    Frame* frame, const CParameter* parameter, long long value
) noexcept nogil:
    # All machines with a known layout are little-endian, so a narrow type reads the low bytes.
    memcpy(<char*>frame + parameter.offset, &value, max(<size_t>parameter.size, sizeof(intptr_t)))


@cython.final
cdef class CCall(NativeCall):
    cdef CFunction _function
    cdef Frame _frame
    cdef tuple _args

    def __init__(self, CFunction function, slots):
        self._function = function
        self.may_be_abandoned = True

    cdef execute(self, Team team, tuple args, layout):
        cdef ValueHeader* failure = NULL
        cdef Frame frame
        if layout is not None:
            args = args[1:]
        self._function.fill(&frame, team.chunker.n if layout is None else layout[0], args)
        self._frame = frame
        self._prepare(layout, self._function.has_result, sizeof(int64_t))
        self._args = args
        try:
            team.run(self)
        finally:
            if not team.is_closed:
                self._args = None
                values = self._take_values(&failure)
        self.raise_first_error()
        return self._joined(values, team.chunker.n)

    cdef bint enter(self, long long start, long long stop, void* value) noexcept nogil:
        self._function.enter(self._frame, start, stop, value)
        return not has_pending_error()

    cdef box(self, void* value):
        return self._function.box(value)


# `numba_entry.py` generates functions of these two types.
ctypedef int32_t (*Entry)(void* args, int64_t start, int64_t stop, void* value) noexcept nogil
ctypedef object (*Boxer)(void* value)


@cython.final
cdef class NumbaCall(NativeCall):
    """Has Numba unpack the arguments, and runs the team from within that, in `on_unpacked`."""

    cdef object _body, _driver, _address
    # This is the compiled driver for calls with so many arguments, and no keywords or defaults.
    cdef object _plain_driver
    cdef Py_ssize_t _plain_count
    cdef BodyCall _fallback
    cdef Entry _entry
    cdef Boxer _boxer
    cdef void* _unpacked
    cdef char _apart[LINE_PAIR_BYTES]
    # These belong to the present call.
    cdef Team _team
    cdef object _layout, _error, _note
    cdef list _values

    def __init__(self, body, slots):
        self._body = body
        self._address = <size_t><PyObject*>self

    cdef execute(self, Team team, tuple args, layout):
        if self._driver is None:
            body = self._body if layout is None else self._body.body
            self._driver = numba_entry.Driver(body, <size_t>on_unpacked)
        if self._fallback is not None:
            return self._fallback.execute(team, args, layout)
        self._team, self._layout = team, layout
        try:
            self._drive(args if layout is None else args[1:])
        except Exception as error:
            if self._note is not None:
                error.add_note(self._note)
                self.errors = []
                raise
            if self._team is None:
                raise
            # It could not be compiled. If the body is at fault, its own call says how.
            fallback = interpreted_call(self._body, self._slots)
            rows = fallback.execute(team, args, layout)
            self._fallback = fallback
            self.why_interpreted = str(error).partition("\n")[0]
            return rows
        finally:
            values, interruption = self._values, self._error
            self._team = self._values = self._error = self._note = None
        if interruption is not None:
            raise interruption
        return self._joined(values, team.chunker.n)

    cdef _drive(self, tuple args):
        keywords = {}
        if args and type(args[-1]) is keywords_type:
            args, keywords = args[:-1], args[-1]
        elif len(args) == self._plain_count and self._plain_driver is not None:
            return self._plain_driver(self._address, *args)
        driver, further = self._driver.plan(len(args), keywords)
        if not further:
            self._plain_driver, self._plain_count = driver, len(args)
        driver(self._address, *args, *[keywords.get(name, default) for name, default in further])

    cdef void* run_team(
        self, Entry entry, Boxer boxer, void* unpacked, size_t value_bytes
    ) noexcept:
        """Return the status with which the body has failed first, for Numba to raise, or NULL."""
        cdef ValueHeader* failure = NULL
        cdef Team team = self._team
        self._team = None
        if entry != self._entry or unpacked != self._unpacked:
            self._entry, self._boxer, self._unpacked = entry, boxer, unpacked
        try:
            self._prepare(self._layout, boxer != NULL, value_bytes)
            try:
                team.run(self)
            finally:
                self._values = self._take_values(&failure)
            self.raise_first_error()
            if failure == NULL:
                return NULL
            self._note = f"in a thread of the pool, on iterations [{failure.start}, {failure.stop})"
            return <char*>failure + VALUE_OFFSET
        except BaseException as error:
            self._error = error
            return NULL

    cdef bint enter(self, long long start, long long stop, void* value) noexcept nogil:
        return self._entry(self._unpacked, start, stop, value)

    cdef box(self, void* value):
        return self._boxer(value)


cdef void* on_unpacked(
    PyObject* call, Entry entry, Boxer boxer, void* unpacked, size_t value_bytes
) noexcept:
    return (<NumbaCall>call).run_team(entry, boxer, unpacked, value_bytes)


cdef BodyCall native_call(body, Py_ssize_t slots):
    inner = body
    if type(body) is BlockBody:
        # A generator of random numbers has to be made in Python for each block.
        inner = body.body if body.seed is None else None
    if type(inner) is CFunction:
        return CCall(inner, slots)
    return NumbaCall(body, slots) if numba_entry.is_nopython(inner) else None
