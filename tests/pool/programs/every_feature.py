"""A script that uses each feature of a pool. Its argument is an expression that opens one."""

import collections
import dataclasses
import decimal
import enum
import functools
import logging
import operator
import os
import sys
import warnings

import numpy as np

import joulepace

Point = collections.namedtuple("Point", "x y")
log = logging.getLogger("survey")
connection = None
SCALE = 1


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Fit:
    slope: float
    where: Point
    colour: Colour = Colour.RED


class Opaque:
    def __init__(self, value):
        self.value = value


def open_pool(**options):
    return eval(sys.argv[1])(**options)


def connect(name):
    global connection
    connection = (name, os.getpid(), open(os.devnull))  # noqa: SIM115, PTH123


def state(pool):
    global SCALE

    def body(start, stop):
        third = decimal.Decimal(1) / 3
        return [(SCALE, os.environ["CASE"], str(third), sys.argv[-1])] * (stop - start)

    loop = pool.loop(body, schedule="static")
    for SCALE in (2, 3):
        os.environ["CASE"] = str(SCALE)
        decimal.getcontext().prec = SCALE
        assert loop(6) == body(0, 6)


def initializer(pool):
    def body(start, stop):
        assert connection[1] == os.getpid()
        return [connection[0]] * (stop - start)

    assert pool.loop(body, schedule="static")(6) == ["db"] * 6
    assert pool.map(lambda _: connection[0], [0]) == ["db"]


def logs_and_warnings(pool):
    def body(start, stop):
        for index in range(start, stop):
            log.info("row %d", index, extra={"index": index})
            log.debug("not wanted")
        warnings.warn("odd", UserWarning, stacklevel=1)
        return np.arange(start, stop)

    records, handler = [], logging.Handler()
    handler.emit = records.append
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with warnings.catch_warnings(record=True, action="default") as said:
        pool.loop(body, schedule="static")(6)
    assert sorted((each.index, each.getMessage()) for each in records) == [
        (index, f"row {index}") for index in range(6)
    ]
    assert [(str(each.message), each.category) for each in said] == [("odd", UserWarning)]


def shared_arrays(pool):
    def relax(start, stop, new, old, *, rate):
        new[start + 1 : stop + 1] += rate * (old[start:stop] + old[start + 2 : stop + 2])

    first = np.random.default_rng(0).random((202, 3))
    u, v, expected = pool.shared(first), pool.shared(first), [first.copy(), first.copy()]
    for schedule in ("auto", "static", "gss"):
        loop = pool.loop(relax, schedule=schedule)
        for _ in range(4):
            assert loop(200, u, v, rate=0.25) is None
            relax(0, 200, *expected, rate=0.25)
            u, v, expected = v, u, expected[::-1]
    assert np.array_equal([u, v], expected)
    pool.map(lambda row: row.fill(7), u[:50])
    pool.executor().submit(np.copyto, u[50:], 8).result()
    assert u[:, 0].tolist() == [7] * 50 + [8] * 152


def reductions_and_draws(pool):
    x = np.random.default_rng(0).random(5000) * 1e6 ** np.linspace(-1, 1, 5000)

    def results(pool, schedule):
        loop = functools.partial(pool.loop, schedule=schedule)
        draws = loop(lambda a, b, rng: rng.random(b - a), seed=7)
        return [
            loop(lambda a, b: x[a:b].sum(), reduce=operator.add)(len(x)),
            loop(lambda a, b: x[a:b][x[a:b] > 1], reduce=np.concatenate)(len(x)).tolist(),
            draws(300).tolist(),
            draws(300).tolist(),
        ]

    expected = results(joulepace.Pool(1), "auto")
    assert all(results(pool, schedule) == expected for schedule in ("auto", "static", "ss"))


def rich_results(pool):
    columns = pool.loop(lambda a, b: {"i": np.arange(a, b), "s": ["x"] * (b - a)})(5)
    assert (columns["i"].tolist(), columns["s"]) == ([0, 1, 2, 3, 4], ["x"] * 5)
    point = pool.loop(lambda a, b: Point(np.arange(a, b), np.zeros(b - a)), schedule="static")(5)
    assert (type(point), point.x.tolist()) == (Point, [0, 1, 2, 3, 4])

    def fit(index):
        return Fit(0.5, Point(index, collections.Counter("aab")))

    assert pool.map(fit, range(8)) == list(map(fit, range(8)))


def failing_items(pool):
    results = pool.map(operator.truediv, range(8), [1, 0] * 4, return_exceptions=True)
    assert results[::2] == [0, 2, 4, 6]
    assert {type(each) for each in results[1::2]} == {ZeroDivisionError}
    with pool.executor() as executor:
        assert list(executor.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        assert isinstance(executor.submit(int, "x").exception(), ValueError)


def main():
    warnings.simplefilter("error", RuntimeWarning)
    with open_pool(initializer=connect, initargs=("db",)) as pool:
        initializer(pool)
    with open_pool() as pool:
        features = state, logs_and_warnings, shared_arrays, reductions_and_draws, rich_results
        for feature in (*features, failing_items):
            feature(pool)
        is_local = "Pool." not in sys.argv[1]
        refusal = pool.executor().submit(Opaque, 1).exception()
        assert is_local or "allow_pickle=True" in str(refusal)
    with open_pool(**({} if is_local else {"allow_pickle": True})) as pool:
        assert [each.value for each in pool.map(Opaque, range(8))] == list(range(8))
    print("all is well")


main()
