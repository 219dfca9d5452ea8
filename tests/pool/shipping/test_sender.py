"""What travels to workers, and how often."""

import functools
import gc
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import joulepace
from joulepace.pool.backends.processes import ProcessBackend
from joulepace.worker.protocol._packets import NO_PAYLOAD


class SpiedBackend(ProcessBackend):
    log: ClassVar = []

    def send(self, worker, message, payload=NO_PAYLOAD):
        self.log.append((worker, message.kind, payload.size))
        super().send(worker, message, payload)


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("joulepace.pool.backends.processes.ProcessBackend", SpiedBackend)
        pool = joulepace.Pool(workers=2, isolate=True)
    with pool:
        yield pool


@pytest.fixture
def sent():
    """(worker, kind, bytes) of each message."""
    SpiedBackend.log.clear()
    return SpiedBackend.log


def test_arguments_go_once_in_a_call_and_constants_and_the_body_once_in_all(pool, sent):
    table, x = pool.constant(np.arange(20_000.0)), np.ones(10_000)
    loop = pool.loop(lambda a, b, x, more: (table + more[0])[a:b] + x[a:b], schedule="ss")
    for _ in range(3):
        assert loop(20, x, [table]).tolist() == list(range(1, 41, 2))
    large = sorted(
        (kind, size // 1000) for _, kind, size in sent if size > 10_000 and kind != "sources"
    )
    assert large == [("keep", 160)] * 2 + [("work", 80)] * 6
    # Each worker stores the constant, the body, and the program that lists its variables.
    assert sum(kind == "keep" for _, kind, _ in sent) == 6


def test_a_constant_is_a_read_only_copy_and_is_forgotten_when_dropped(pool, sent):
    original = np.zeros(3)
    table, loop = pool.constant(original), pool.loop(lambda a, b, x: x[a:b], schedule="static")
    original += 1
    assert loop(3, table).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="read-only"):
        table[0] = 1
    gc.collect()
    loop(3, original)
    sent.clear()
    del table
    loop(3, original)
    assert [kind for _, kind, _ in sent].count("forget") == 2


def test_a_large_argument_goes_again_only_when_it_has_changed(pool, sent):
    x = np.zeros(500_000)
    loop = pool.loop(lambda a, b, x: x[-1:], schedule="static")

    def megabytes_of_a_call():
        sent.clear()
        assert loop(2, x).tolist() == [x[-1]] * 2
        return sum(size for _, kind, size in sent if kind != "sources") // 1_000_000

    assert [megabytes_of_a_call(), megabytes_of_a_call()] == [8, 0]
    x[-1] = 1
    assert [megabytes_of_a_call(), megabytes_of_a_call()] == [8, 0]


def test_a_variable_that_changes_takes_no_other_along(pool, sent):
    names = {"__name__": "__main__", "table": list(range(50_000)), "step": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        vars(main).update(names)
        loop = pool.loop(eval("lambda a, b: [table[step]]", vars(main)), schedule="static")
        loop(2)
        sent.clear()
        main.step = 7
        assert loop(2) == [7, 7]
    assert sum(size for _, _, size in sent) < 10_000


def test_mapped_items_go_only_to_their_worker(pool, sent):
    pool.map(len, [os.urandom(10_000) for _ in range(100)])
    assert sum(size for _, kind, size in sent if kind != "sources") < 1_100_000


def rebound_cell():
    value = 1

    def change():
        nonlocal value
        value = 2

    return lambda a, b: [value], change


def in_a_helper():
    read, change = rebound_cell()
    return lambda a, b: read(a, b), change


def rebound_global():
    names = {"__name__": "__main__", "scale": 1}
    return eval("lambda a, b: [scale for _ in 'x']", names), lambda: names.update(scale=2)


def new_global():
    names = {"__name__": "__main__"}
    return eval("lambda a, b: [abs(-1)]", names), lambda: names.update(abs=lambda _: 2)


def within(container, key):
    return lambda: (lambda a, b: [container[key]], lambda: container.__setitem__(key, 2))


def appended():
    values = [1]
    return lambda a, b: [values[-1]], lambda: values.append(2)


def attribute():
    state = types.SimpleNamespace(value=1)
    return lambda a, b: [state.value], lambda: setattr(state, "value", 2)


def default():
    def body(a, b, value=1):
        return [value]

    return body, lambda: setattr(body, "__defaults__", (2,))


def keyword():
    body = functools.partial(lambda a, b, value: [value], value=1)
    return body, lambda: body.keywords.update(value=2)


def class_attribute():
    class Settings:
        value = 1

    return lambda a, b: [Settings.value], lambda: setattr(Settings, "value", 2)


@pytest.mark.parametrize(
    "make",
    [
        *(rebound_cell, in_a_helper, rebound_global, new_global, appended, attribute, default),
        *(keyword, class_attribute, within([1], 0), within({"a": 1}, "a")),
        *(within(np.ones(9), 4), within(np.ones(1_000_000), 4)),
    ],
)
def test_workers_see_every_change_in_what_a_body_names(pool, make):
    body, change = make()
    loop = pool.loop(body, schedule="static")
    assert [loop(2), loop(2)] == [[1, 1]] * 2
    change()
    assert [loop(2), loop(2)] == [[2, 2]] * 2


def test_thousands_of_constants_and_arguments_wait_their_turn(pool):
    tables = [pool.constant(np.full(9000, at)) for at in range(300)]
    loop = pool.loop(lambda a, b, *all: [sum(each[0] for each in all)], schedule="static")
    assert loop(2, *tables, *np.ones((3000, 20))) == [44_850 + 3000] * 2


def test_a_module_that_was_loaded_from_a_path_is_sent_as_text(pool, tmp_path, monkeypatch):
    (tmp_path / "file.py").write_text("def negate(x):\n    return -x\n")
    spec = importlib.util.spec_from_file_location("plug.ins", tmp_path / "file.py")
    monkeypatch.setitem(sys.modules, "plug", types.ModuleType("plug"))
    monkeypatch.setitem(sys.modules, "plug.ins", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert pool.map(module.negate, [1, 2]) == [-1, -2]


OWN_MODULE = """
import own_settings
OFFSETS = {"a": 0}
def shifted(value):
    return value + OFFSETS["a"]
def body(start, stop):
    return [shifted(own_settings.VALUE)] * (stop - start)
"""


def test_workers_follow_the_variables_of_the_users_modules_and_a_reload(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("VALUE = 0")
    (tmp_path / "own_physics.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    physics, settings = map(importlib.import_module, ("own_physics", "own_settings"))
    with joulepace.Pool(2) as pool:
        loop, settings.VALUE = pool.loop(physics.body, schedule="static"), 1
        with pytest.raises(joulepace.InputError, match="cannot be sent"):
            loop(2, (each for each in ()))
        assert loop(2) == [1, 1]
        physics.OFFSETS["a"] = 10
        assert (loop(2), pool.map(physics.shifted, [0, 0])) == ([11, 11], [10, 10])
        edited = OWN_MODULE.replace("value + OFFSETS", "helper(value) + OFFSETS")
        (tmp_path / "own_physics.py").write_text(f"{edited}\ndef helper(value):\n    return -value")
        importlib.reload(physics)
        assert (loop(2), pool.map(physics.shifted, [2, 2])) == ([-1, -1], [-2, -2])


def test_a_class_that_comes_back_is_left_as_it_was(pool):
    gravity = 1

    class Stone:
        def weight(self):
            return gravity

    stones = [pool.constant(Stone()), *pool.map(lambda _: Stone(), [0])]
    gravity = 2
    assert [each.weight() for each in (*stones, Stone())] == [2, 2, 2]


def test_a_changed_constant_is_refused(pool):
    settings, loop = pool.constant({"dt": 1}), pool.loop(lambda a, b, each: [each["dt"]])
    assert loop(1, settings) == [1]
    settings["dt"] = 2
    with pytest.raises(joulepace.InputError, match="a constant has been changed"):
        loop(1, settings)


def test_a_random_generator_that_would_repeat_itself_is_warned_of(pool):
    rng = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match="each worker draws the same numbers"):
        pool.loop(lambda start, stop: rng.random(stop - start))(4)


def test_mapping_changes_no_item_and_keeps_no_descriptor():
    items = list(np.zeros((6, 600_000)))
    with joulepace.Pool(2) as pool:
        before = len(list(Path("/proc/self/fd").iterdir()))
        results = pool.map(lambda item: np.add(item, 1, out=item), items)
        assert len(list(Path("/proc/self/fd").iterdir())) <= before
    assert (np.max(items), np.min(results)) == (0, 1)


def test_progress_rises_to_the_end(pool):
    for each in (pool, joulepace.Pool(1)):
        told = []
        each.loop(np.arange, schedule="gss", progress=lambda *pair: told.append(pair))(500)  # noqa: B023
        assert (told == sorted(set(told)), len(told) > 1, told[-1]) == (True, True, (500, 500))
        assert len(each.loop(np.arange, name="[/x]", progress=True)(5)) == 5


def test_a_technique_and_a_selector_of_ones_own(pool):
    class Threes(joulepace.Technique):
        def size(self, turn):
            return 3

    class Alternate(joulepace.Selector):
        runs = ()

        def choose(self):
            return Threes() if len(self.runs) % 2 else "static"

        def learn(self, run):
            self.runs += ((run.technique, run.n, run.workers, run.chunks),)

    assert pool.loop(np.arange, schedule=Threes())(9).tolist() == list(range(9))
    loop = pool.loop(np.arange, schedule=(selector := Alternate()))
    loop(9), loop(9)
    assert selector.runs == (("static", 9, 2, 2), ("Threes", 9, 2, 3))
    Threes.size = lambda self, turn: 2.5
    with pytest.raises(joulepace.InputError, match=r"Threes\.size returned 2\.5"):
        loop(9), loop(9)
