"""`Pool.map`, and pools that several threads use."""

import operator
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize

import joulepace
from joulepace.pool.pool import recorded_loops


@pytest.fixture(
    scope="module", params=[{"workers": 1}, {"workers": 2}, {"workers": 3, "isolate": True}]
)
def pool(request):
    with joulepace.Pool(**request.param) as pool:
        yield pool


@pytest.mark.parametrize("count", [1, 2, 50])
def test_several_iterables_and_progress(pool, count):
    told = []
    results = pool.map(
        operator.mul, range(count), iter(range(99)), progress=lambda *at: told.append(at)
    )
    assert (results, told[-1]) == ([n * n for n in range(count)], (count, count))


@pytest.mark.parametrize("items", [["x", "1"], ["0", "x", "2", None, *"456789"]])
def test_a_failing_item_loses_no_other(pool, items):
    with pytest.raises(ValueError, match="invalid literal") as raised:
        pool.map(int, items)
    for results in (raised.value.map_results, pool.map(int, items, return_exceptions=True)):
        assert [str(each) for each in results if isinstance(each, int)] == [
            item for item in items if item not in ("x", None)
        ]
    assert f"in item {items.index('x')} of a map" in raised.value.__notes__[-1]
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args


@pytest.mark.slow
def test_nor_does_one_that_ends_its_worker():
    with joulepace.Pool(2, isolate=True) as pool:
        results = pool.map(
            lambda n: os._exit(3) if n == 5 else n, range(20), return_exceptions=True
        )
    assert "a worker died with exit status 3" in str(results.pop(5))
    assert results == [n for n in range(20) if n != 5]


def test_it_learns_for_each_function_across_calls():
    with joulepace.Pool(2) as pool:
        for shift in range(20):
            assert pool.map(lambda n: n + shift, range(9)) == list(range(shift, shift + 9))  # noqa: B023
        pool.map(abs, range(9))
        first, second = recorded_loops(pool)["loops"]
    assert (first["calls"], first["techniques"]["survey"], second["calls"]) == (20, 1, 1)


def test_scipy_takes_it_as_workers(pool):
    def minimum(workers):
        options = {"seed": 1, "maxiter": 5, "updating": "deferred", "workers": workers}
        return scipy.optimize.differential_evolution(
            scipy.optimize.rosen, [(0, 2)] * 2, **options
        ).x

    assert np.array_equal(minimum(pool.map), minimum(map))


def test_two_threads_with_a_task_each_run_at_once(tmp_path):
    def meet(name):
        (tmp_path / name).touch()
        deadline_s = time.monotonic() + 30
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline_s:
            time.sleep(0.01)
        return len(list(tmp_path.iterdir()))

    with joulepace.Pool(2) as pool, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda name: pool.map(meet, [name]), "ab")) == [[2], [2]]


def test_a_body_may_use_the_pool_from_a_thread_that_it_waits_for(pool):
    def in_thread(n):
        with pool.step():
            return int(inner(n).sum()) + sum(pool.map(abs, [-1])) + sum(pool.loop(np.arange)(2))

    def body(start, stop):
        with ThreadPoolExecutor(1) as threads:
            return list(threads.map(in_thread, range(start, stop)))

    inner = pool.loop(np.arange)
    assert pool.loop(body, schedule="static")(4) == [2, 2, 3, 5]
