"""A user's program, written for release b3c266a. Never change it to suit a later release."""

import json
import time
from pathlib import Path

import numpy as np

import joulepace
from joulepace import InputError, JoulepaceError, Pool, Selector, Technique, WorkerError, qtm


class Thirds(Technique):
    def __init__(self):
        self.calls = 0
        self.iterations = 0

    def start(self):
        self.calls += 1

    def size(self, turn):
        assert 0 <= turn.worker < turn.workers
        assert 0 < turn.remaining <= turn.n
        assert turn.issued >= 0
        return turn.remaining // (3 * turn.workers)

    def record(self, timing):
        assert min(timing.worker, timing.start, timing.computing_s) >= 0
        assert isinstance(timing.overhead_s, float)
        self.iterations += timing.iterations


class InTurn(Selector):
    def __init__(self, *choices):
        self.choices = choices
        self.runs = []

    def choose(self):
        return self.choices[len(self.runs) % len(self.choices)]

    def learn(self, run):
        self.runs.append(run)


def scaled(start, stop, x, factor):
    return x[start:stop] * factor, np.arange(start, stop)


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


thirds = Thirds()
selector = InTurn("static", thirds, "serial")
with Pool(workers=2, objective="time", state="learned.json") as pool:
    x = pool.constant(np.arange(100.0))
    loop = pool.loop(scaled, name="scaled", schedule=selector, min_chunk=2, max_chunk=60)
    for _ in range(3):
        with pool.step():
            values, indices = loop(100, x, 2)
        assert values.tolist() == (2 * indices).tolist() == list(range(0, 200, 2))
    assert (thirds.calls, thirds.iterations) == (1, 100)
    assert [run.technique for run in selector.runs] == ["static", "Thirds", "serial"]
    assert all(run.n == 100 and run.seconds > 0 and run.chunks >= 1 for run in selector.runs)
    assert (loop.stats.name, loop.stats.calls, pool.stats.steps) == ("scaled", 3, 3)
    assert loop.stats.techniques == {"static": 1, "Thirds": 1, "serial": 1}

    seen = []
    pool.loop(np.arange, min_chunk="expert", progress=lambda done, n: seen.append((done, n)))(50)
    assert seen[-1] == (50, 50)
    assert pool.map(abs, [-1, 2]) == [1, 2]
    assert isinstance(raised(pool.loop(lambda start, stop: 1 / 0), 4), ZeroDivisionError)
    assert isinstance(raised(pool.loop, scaled, schedule="no-such"), InputError)
    assert qtm.run(pool=pool, particles=51, steps=3).steps == 3

    late = raised(pool.loop(lambda start, stop: time.sleep(30), timeout_s=0.1), 1)
    assert isinstance(late, WorkerError)
    assert isinstance(late, TimeoutError)
    assert isinstance(late, JoulepaceError)

pool.save_stats("stats.json")
assert json.loads(Path("stats.json").read_text())["kind"] == "loops"
with joulepace.measure(root=".") as used:
    pass
assert used.energy_j is None
assert used.problems
print("done")
