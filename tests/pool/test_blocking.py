"""Loops with `reduce` or `seed`."""

import math
import operator

import numpy as np
import pytest
import scipy.stats

import joulepace


@pytest.fixture(scope="module")
def pool():
    with joulepace.Pool(2) as pool:
        yield pool


def draws(start, stop, rng):
    return rng.random(stop - start)


@pytest.mark.parametrize("n", [0, 1, 63, 65, 100_003])
def test_a_reduction_covers_every_index_once_and_in_order(pool, n):
    loop = pool.loop(lambda start, stop: list(range(start, stop)), reduce=operator.add)
    assert loop(n) == list(range(n))


def test_a_sum_has_the_same_bits_on_any_workers_under_any_schedule(pool):
    x = np.random.default_rng(0).normal(size=10_000) * np.logspace(-8, 8, 10_000)
    with joulepace.Pool(3, isolate=True) as three:
        sums = {
            each.loop(lambda a, b: x[a:b].sum(), schedule=schedule, reduce=operator.add)(len(x))
            for each in (joulepace.Pool(1), pool, three)
            for schedule in ("auto", "static", "gss", "af")
        }
    assert list(sums) == [pytest.approx(math.fsum(x))]


def test_a_body_may_use_one_buffer_for_every_block(pool):
    def histogram(start, stop, *, bins):
        return np.bincount(np.arange(start, stop) % bins, minlength=bins)

    assert pool.loop(histogram, reduce=operator.iadd)(1000, bins=4).tolist() == [250] * 4
    buffer = np.zeros(1)
    reusing = joulepace.Pool(1).loop(lambda a, b: buffer.fill(a) or buffer, reduce=operator.add)
    assert reusing(4).tolist() == [6]


def test_rows_of_unequal_number_are_joined_by_column(pool):
    def multiples(start, stop):
        found = np.arange(-(-start // 97) * 97, stop, 97)
        return {"number": found, "text": list(map(str, found))}

    found = pool.loop(multiples, reduce=np.concatenate)(300)
    assert (found["number"].tolist(), found["text"]) == (
        [0, 97, 194, 291],
        ["0", "97", "194", "291"],
    )


def test_draws_are_uniform_and_independent_across_blocks_calls_and_seeds(pool):
    loop = pool.loop(draws, seed=7, schedule="gss")
    calls = [loop(64_000), loop(64_000), pool.loop(draws, seed=8)(64_000)]
    blocks = np.reshape(calls, (-1, 1000))
    assert scipy.stats.kstest(blocks.ravel(), "uniform").pvalue > 0.001
    # Of 18,000 pairs of independent blocks, hardly any would correlate by five deviations.
    assert np.abs(np.triu(np.corrcoef(blocks), 1)).max() < 5 / math.sqrt(1000)
    assert np.array_equal(joulepace.Pool(1).loop(draws, seed=7)(64_000), calls[0])
    assert len(loop(0)) == 0


def test_a_blocks_generator_can_spawn_others(pool):
    def from_children(start, stop, rng):
        return [child.random() for _ in range(start, stop) for child in rng.spawn(1)]

    found = pool.loop(from_children, seed=7)(200)
    assert found == joulepace.Pool(1).loop(from_children, seed=7)(200)
    assert len(set(found)) == 200


def test_limits_progress_and_errors_are_in_the_users_iterations(pool):
    told = []
    options = {"reduce": operator.add, "progress": lambda *pair: told.append(pair)}
    assert pool.loop(lambda a, b: [b - a], min_chunk=400, **options)(1000) == [400, 400, 200]
    assert told[-1] == (1000, 1000)
    assert set(pool.loop(lambda a, b: [b - a], max_chunk=5, **options)(1000)) == {5}
    with pytest.raises(ZeroDivisionError) as raised:
        pool.loop(lambda a, b: 1 / a, schedule="static", reduce=max)(640)
    assert raised.value.__notes__ == ["in a worker, on iterations [0, 320)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed: -1"),
        ({"seed": 1.5}, "seed: 1.5"),
        ({"reduce": "sum"}, "reduce must be"),
    ],
)
def test_bad_arguments(pool, options, message):
    with pytest.raises(joulepace.InputError, match=message):
        pool.loop(draws, **options)
