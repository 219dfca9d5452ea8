"""Statistics, saved learning and energy all follow a loop through `LoopObserver`."""

import numpy as np
import pytest

import joulepace
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._observer import LoopObserver


class Listener(LoopObserver):
    def __init__(self):
        self.heard = []

    def on_call_began(self, now_s):
        self.heard.append("began")

    def on_call_ended(self, call):
        self.heard.append((call.technique, call.n, call.chunks, set(call.busy_s())))

    def on_call_failed(self):
        self.heard.append("failed")


@pytest.fixture
def listener(monkeypatch):
    listener, create_observers = Listener(), PoolRuntime.create_observers

    def with_listener(*args):
        recorder, observers = create_observers(*args)
        return recorder, [*observers, listener]

    monkeypatch.setattr(PoolRuntime, "create_observers", with_listener)
    return listener


@pytest.mark.parametrize(
    ("workers", "ended"),
    [(1, ("serial", 10, 1, {"caller"})), (2, ("static", 10, 2, {0, "caller"}))],
)
def test_each_call_that_begins_either_ends_or_fails(listener, workers, ended):
    with joulepace.Pool(workers) as pool:
        loop = pool.loop(lambda start, stop, x: np.arange(start, stop) * (1 / x), schedule="static")
        loop(0, 1)
        loop(10, 1)
        with pytest.raises(ZeroDivisionError):
            loop(10, 0)
    assert listener.heard == ["began", ended, "began", "failed"]
    assert loop.stats.calls == 1
