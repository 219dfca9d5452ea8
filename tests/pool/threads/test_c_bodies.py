"""C functions as bodies, from ctypes and as capsules. These tests also run on 32-bit ARM."""

import ctypes
import operator
import threading

import numpy as np
import pytest
from numpy.ctypeslib import ndpointer

import joulepace
from joulepace.qtm import _in_place

DOUBLES = ctypes.POINTER(ctypes.c_double)
INDEX = ctypes.c_int64


@pytest.fixture
def pool():
    with joulepace.Pool.threads(2) as pool:
        yield pool


def c_function(function, result, *parameters):
    """Return machine code that reads its arguments as C does, and passes them to `function`."""
    return ctypes.CFUNCTYPE(result, *parameters)(function)


@pytest.mark.parametrize("seed", range(30))
def test_every_argument_arrives_whatever_the_order_of_the_types(pool, seed):
    rng = np.random.default_rng(seed)
    values = {
        ctypes.c_int8: -5,
        ctypes.c_uint16: 60_000,
        ctypes.c_int32: -(2**31),
        ctypes.c_int64: -(2**40),
        ctypes.c_bool: True,
        ctypes.c_float: 0.25,
        ctypes.c_double: 1e-300,
    }
    kinds = [list(values)[index] for index in rng.permutation(14)[: rng.integers(12)] % 7]
    args = [
        values[kind] if kind is ctypes.c_bool else values[kind] + at
        for at, kind in enumerate(kinds)
    ]
    seen = []
    index = (ctypes.c_int, INDEX)[seed % 2]
    body = c_function(lambda *given: seen.append(given), None, index, index, *kinds)
    loop = pool.loop(body, schedule="static")
    assert loop(4, *args) is None
    assert sorted(seen) == [(0, 2, *args), (2, 4, *args)]


def test_arrays_stand_for_pointers_and_results_are_reduced(pool):
    def total(start, stop, x):
        return sum(x[start:stop])

    x = np.arange(1000.0)
    for result in (ctypes.c_double, ctypes.c_int, ctypes.c_int64):
        convert = float if result is ctypes.c_double else int
        body = c_function(lambda *args, f=convert: f(-total(*args)), result, INDEX, INDEX, DOUBLES)
        assert pool.loop(body, reduce=operator.add)(1000, x) == -499500
        assert pool.loop(body, reduce=operator.add)(1000, x.ctypes.data_as(DOUBLES)) == -499500
    with pytest.raises(joulepace.InputError, match=r"give the loop `reduce`; .* restype"):
        pool.loop(body)


@pytest.mark.parametrize(
    ("parameter", "argument", "message"),
    [
        (DOUBLES, np.zeros(4, np.float32), "an array of float64, not of float32"),
        (DOUBLES, np.zeros(8)[::2], "a contiguous array"),
        (DOUBLES, [0.0], "an array, not"),
        (DOUBLES, 12345, "an array, not"),
        (ndpointer(float, ndim=2), np.zeros(4), "must have 2 dimension"),
        (ctypes.c_int8, 300, "a whole number from -128 to 127, not 300"),
        (ctypes.c_int, 1.5, "a whole number"),
        (ctypes.c_double, "1", "a number, not '1'"),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_an_argument_that_would_corrupt_memory_is_refused(workers, parameter, argument, message):
    body = c_function(pytest.fail, None, INDEX, INDEX, parameter)
    with joulepace.Pool.threads(workers) as pool:
        with pytest.raises(joulepace.InputError, match=f"parameter 3 .* takes .*{message}"):
            pool.loop(body)(4, argument)
        with pytest.raises(joulepace.InputError, match="takes 1 arguments after start and stop"):
            pool.loop(body)(4)


def test_a_function_that_is_no_body_is_refused(pool):
    with pytest.raises(joulepace.InputError, match=r"set abs\.argtypes"):
        pool.loop(ctypes.CDLL(None).abs)
    with pytest.raises(joulepace.InputError, match="must begin with two integers"):
        pool.loop(c_function(print, None, ctypes.c_double, INDEX))
    with pytest.raises(joulepace.InputError, match="from -2147483648 to 2147483647"):
        pool.loop(c_function(print, None, ctypes.c_int, ctypes.c_int))(2**31)


def test_a_signature_with_other_types_is_called_through_ctypes(pool):
    seen = []
    body = c_function(lambda *given: seen.append(given), None, INDEX, INDEX, ctypes.c_char_p)
    pool.loop(body, schedule="static")(2, b"text")
    assert sorted(seen) == [(0, 1, b"text"), (1, 2, b"text")]
    body = c_function(lambda a, b, x: sum(x[a:b]), ctypes.c_float, INDEX, INDEX, DOUBLES)
    assert pool.loop(body, reduce=operator.add)(9, np.ones(9)) == 9


def test_the_values_of_ctypes_are_taken_too(pool):
    class Settings(ctypes.Structure):
        _fields_ = (("scale", ctypes.c_int),)

    def total(start, stop, settings, factor):
        return (stop - start) * settings[0].scale * factor

    body = c_function(
        total, ctypes.c_double, INDEX, INDEX, ctypes.POINTER(Settings), ctypes.c_double
    )
    assert pool.loop(body, reduce=operator.add)(4, Settings(3), ctypes.c_double(0.5)) == 6


def test_a_capsule_has_its_types_checked_and_needs_threads(pool):
    capsule = _in_place.__pyx_capi__["line_quantum"]
    x, frozen = np.zeros(20), pool.constant(np.zeros(40))
    with pytest.raises(joulepace.InputError, match=r"parameter 7 .* a writable array"):
        pool.loop(capsule)(20, np.zeros(5, np.int32), x, frozen, x, frozen, x, x)
    with (
        joulepace.Pool(1) as processes,
        pytest.raises(joulepace.InputError, match=r"Pool\.threads"),
    ):
        processes.loop(capsule)


def test_more_chunks_than_the_log_holds_are_all_counted(pool, tmp_path):
    threads = set()
    body = c_function(lambda *_: threads.add(threading.get_ident()), None, INDEX, INDEX)
    loop = pool.loop(body, max_chunk=1)
    loop(5000)
    assert (loop.stats.chunks, len(threads)) == (5000, 2)
