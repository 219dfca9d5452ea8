"""`Pool.executor`, and the libraries that run on it."""

import asyncio
import concurrent.futures
import os
import threading
import time

import dask
import joblib
import numpy as np
import pytest

import joulepace
from joulepace.pool.execution.task_queue import TaskQueue

from support.processes import eventually, is_alive

SHIFT = 0


@pytest.fixture(scope="module")
def pool():
    with joulepace.Pool(2) as pool:
        yield pool


def shifted(x):
    return x[0] + SHIFT


def test_a_task_sees_its_arguments_and_variables_as_they_were_when_it_was_submitted(
    pool, monkeypatch
):
    x, futures = np.zeros(200_000), []
    with pool.executor() as executor:
        for step in range(20):
            monkeypatch.setitem(globals(), "SHIFT", 100 * step)
            x[0] = step
            futures.append(executor.submit(shifted, x=x))
    assert [future.result(0) for future in futures] == [101 * step for step in range(20)]
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_each_failure_stays_with_its_own_task(pool):
    with pool.executor() as executor:
        calls = [(int, "x"), (id, threading.Lock()), (threading.Lock,), (os._exit, 3), (abs, -1)]
        errors = [future.exception() for future in [executor.submit(*call) for call in calls]]
    assert list(map(type, errors)) == [
        *(ValueError, joulepace.InputError, TypeError, joulepace.WorkerError, type(None))
    ]


@pytest.mark.parametrize("chunksize", [None, 1, 7])
def test_map_yields_each_result_up_to_the_first_failure(pool, chunksize):
    found = []
    with pool.executor() as executor, pytest.raises(ZeroDivisionError):
        found.extend(executor.map(divmod, [6] * 999, range(-500, 500), chunksize=chunksize))
    assert found == [divmod(6, n) for n in range(-500, 0)]


def test_loops_and_callbacks_go_on_beside_tasks(pool):
    loop, seen = pool.loop(np.arange, schedule="static"), []
    with pool.executor() as executor:
        for _ in range(5):
            future = executor.submit(time.sleep, 0.01)
            future.add_done_callback(lambda _: seen.append(loop(3).sum() + pool.map(abs, [-1])[0]))
            assert loop(4).tolist() == [0, 1, 2, 3]
    eventually(lambda: seen == [4] * 5)


def test_waiting_tasks_can_be_cancelled_and_closing_the_pool_ends_running_ones(tmp_path):
    def hang():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(1000)

    with joulepace.Pool(1, isolate=True) as pool:
        executor = pool.executor()
        running, waiting = executor.submit(hang), executor.submit(abs, 1)
        (pid_file,) = eventually(lambda: list(tmp_path.iterdir()))
        executor.shutdown(wait=False, cancel_futures=True)
        assert (running.running(), waiting.cancelled()) == (True, True)
    assert "the pool was closed" in str(running.exception(60))
    assert not is_alive(int(pid_file.name))


def test_a_lost_write_is_warned_of(pool):
    found = []
    with pytest.warns(RuntimeWarning, match="changes `found` in a worker"):
        pool.executor().submit(lambda: found.append(1)).result()
    with pytest.warns(RuntimeWarning, match="draws from the random generator `rng`"):
        pool.executor().submit(lambda rng: rng.random(), rng=np.random.default_rng(0)).result()


def test_asyncio_and_dask_run_on_it(pool):
    async def in_a_worker():
        return await asyncio.get_running_loop().run_in_executor(executor, os.getpid)

    with pool.executor() as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert asyncio.run(in_a_worker()) != os.getpid()
        parts = [dask.delayed(lambda n: (n * n, os.getpid()))(n) for n in range(30)]
        squares, pids = zip(*dask.compute(*parts, scheduler=executor), strict=True)
    assert (sum(squares), os.getpid() in pids) == (8555, False)


@pytest.mark.parametrize("has_pool", [False, True])
def test_joblib_gets_results_generators_and_errors(pool, has_pool):
    joulepace.register_joblib(pool if has_pool else None)
    with joblib.parallel_config(backend="joulepace", n_jobs=2):
        assert os.getpid() not in joblib.Parallel()(joblib.delayed(os.getpid)() for _ in range(9))
        calls = (joblib.delayed(abs)(-n) for n in range(500))
        assert list(joblib.Parallel(return_as="generator")(calls)) == list(range(500))
        loop = pool.loop(np.arange, schedule="static")
        assert joblib.Parallel()(joblib.delayed(len)(loop(n)) for n in range(20)) == list(range(20))
        with pytest.raises(TypeError, match="'str' object"):
            joblib.Parallel()(joblib.delayed(time.sleep)(each) for each in (1000, "x", 1000))
        assert joblib.Parallel()(joblib.delayed(abs)(-n) for n in range(3)) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_scikit_learn_gives_identical_results(pool):
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV

    def results(n_jobs):
        x, y = make_classification(300, random_state=0)
        forest = RandomForestClassifier(10, random_state=0, n_jobs=n_jobs).fit(x, y)
        search = GridSearchCV(forest, {"max_depth": [1, 2, 4]}, n_jobs=n_jobs).fit(x, y)
        trees = [tree.tree_.threshold.tolist() for tree in forest.estimators_]
        return trees, search.cv_results_["mean_test_score"].tolist(), search.best_params_

    joulepace.register_joblib(pool)
    steps = pool.stats.steps
    with joblib.parallel_config(backend="joulepace"):
        assert results(2) == results(1)
    eventually(lambda: pool.stats.steps > steps)


@pytest.mark.parametrize(("seconds", "held"), [(1.0, [1, 1]), (0.001, [4, 4])])
def test_only_brief_tasks_are_queued_at_a_worker(seconds, held):
    queue = TaskQueue()
    queue.waiting.extend(range(1000))
    for round_number in range(100):
        if round_number:
            queue.on_finished(0, seconds)
        for worker_id, task in queue.assign([0, 1]):
            queue.hold(worker_id, task)
    assert [len(tasks) for tasks in queue.held.values()] == pytest.approx(held, abs=0.25 * held[0])
    first, *queued = queue.held[1]
    assert queue.on_lost(1) == first
    assert list(queue.waiting)[: len(queued)] == queued
