"""Shared arrays and memory-mapped files, on local workers."""

import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import joulepace

from support.processes import eventually, is_alive

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(
    scope="module", params=[{"workers": 1}, {"workers": 2}, {"workers": 2, "isolate": True}]
)
def pool(request):
    with joulepace.Pool(**request.param) as pool:
        yield pool


def add_one(start, stop, x):
    x[start:stop] += 1


@pytest.mark.parametrize("schedule", ["auto", "static", "ss"])
def test_each_row_is_written_exactly_once_in_each_call(pool, schedule):
    def body(start, stop):
        counts[start:stop] += 1
        return counts[start:stop]

    counts = pool.shared(np.zeros(50, int))
    loop = pool.loop(body, schedule=schedule)
    assert [set(loop(50)) for _ in range(20)] == [{call + 1} for call in range(20)]


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-2, 1], lambda x: x.reshape(-1)[3:], lambda x: x.view("i8")],
)
@pytest.mark.parametrize("order", "CF")
def test_views_are_shared_too(pool, view, order):
    expected = np.zeros((6, 4), order=order)
    shared = pool.shared(expected)
    if np.shares_memory(view(expected), expected):
        pool.loop(add_one, schedule="static")(len(view(shared)), x=view(shared))
        view(expected)[...] += 1
    assert (type(shared), shared.strides) == (np.ndarray, expected.strides)
    assert np.array_equal(shared, expected)


def test_other_arguments_stay_read_only_and_the_error_says_what_to_do(pool):
    with pytest.raises(ValueError, match="read-only") as raised:
        pool.loop(add_one)(4, x=np.zeros(4))
    assert "pool.shared" in raised.value.__notes__[-1]


def test_what_cannot_be_shared_is_refused(pool):
    assert pool.shared([]).shape == (0,)
    first = pool.shared([1.0])
    assert not np.shares_memory(first, pool.shared(first))
    for value in (np.array([None]), np.ma.array([1.0])):
        with pytest.raises(joulepace.InputError, match="cannot be shared"):
            pool.shared(value)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_writes_reach_a_mapped_file_however_it_is_passed(pool, tmp_path, is_deleted):
    with tempfile.TemporaryFile() if is_deleted else (tmp_path / "out").open("w+b") as file:
        out = np.memmap(file, "i4", "w+", offset=5000, shape=(40, 3))
        pool.loop(add_one, schedule="static")(40, out)
        pool.loop(lambda a, b: add_one(a, b, out), schedule="static")(40)
        pool.map(lambda row: add_one(row, row + 1, out), range(40))
        file.seek(5000)
        assert np.frombuffer(file.read(), "i4").tolist() == [3] * 120


def test_a_mapped_file_is_not_copied_unless_its_changes_are_private(tmp_path):
    def is_mapped(start, stop, data):
        return [(data[0], "big.dat" in Path("/proc/self/maps").read_text())]

    np.zeros(1000).tofile(tmp_path / "big.dat")
    private = np.memmap(tmp_path / "big.dat", float, "c")
    private[0] = 1
    with joulepace.Pool(1, isolate=True) as pool:
        loop = pool.loop(lambda a, b, data: [data[0]])
        assert loop(1, private) == [1]
        assert pool.loop(is_mapped)(1, np.memmap(tmp_path / "big.dat", float, "r")) == [(0, True)]


@pytest.mark.slow
def test_a_slow_chunk_gets_no_copy_and_a_lost_one_is_an_error():
    def body(start, stop, x, action):
        x[start:stop] += 1
        if start == 0:
            action()

    with joulepace.Pool(2, isolate=True) as pool:
        x, loop = pool.shared(np.zeros(10)), pool.loop(body, schedule="ss")
        loop(10, x, lambda: time.sleep(1.5))
        assert x.tolist() == [1] * 10
        with pytest.raises(joulepace.WorkerError, match=r"lost on iterations \[0, 1\), which cann"):
            loop(10, x, lambda: os._exit(1))
        assert x[0] == 2
        os.kill(worker := pool.map(lambda _: os.getpid(), [0])[0], 9)
        eventually(lambda: not is_alive(worker))
        # A worker that dies just before a call is taken to have died in it.
        time.sleep(0.1)
        loop(10, x, int)
        assert x[0] == 3


def test_workers_let_go_of_a_shared_array_when_the_program_does():
    def mappings(_):
        return Path("/proc/self/maps").read_text().count("memfd:joulepace")

    with joulepace.Pool(1, isolate=True) as pool:
        loop, before = pool.loop(add_one), pool.map(mappings, [0])
        for _ in range(20):
            loop(4, pool.shared(np.zeros(4)))
        gc.collect()
        pool.map(mappings, [0])
        assert pool.map(mappings, [0]) == before
