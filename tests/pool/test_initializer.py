import os

import pytest

import joulepace

state = {}
SCALE = 1


def set_up(scale):
    global SCALE
    state["pid"], SCALE = os.getpid(), scale


def body(start, stop):
    return [(state["pid"] == os.getpid(), SCALE)] * (stop - start)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("isolate", [False, True])
def test_each_process_keeps_what_it_has_set_until_the_program_sets_that(isolate, monkeypatch):
    monkeypatch.setitem(globals(), "state", {})
    monkeypatch.setitem(globals(), "SCALE", 1)
    with joulepace.Pool(2, isolate=isolate, initializer=set_up, initargs=[5]) as pool:
        loop = pool.loop(body, schedule="static")
        assert (loop(4), bool(state)) == ([(True, 5)] * 4, not isolate)
        monkeypatch.setitem(globals(), "SCALE", 6)
        assert loop(4) == [(True, 6)] * 4


def test_it_runs_once_in_each_process_and_again_in_a_replacement(tmp_path):
    def note():
        with (tmp_path / "pids").open("a") as file:
            print(os.getpid(), file=file)

    def die_once(start, stop):
        if start == 0 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return [str(os.getpid()) in (tmp_path / "pids").read_text().split()]

    with joulepace.Pool(1, isolate=True, initializer=note) as pool:
        assert len((tmp_path / "pids").read_text().split()) == 1
        assert pool.loop(die_once, max_chunk=1)(3) == [True] * 3
    assert len(set((tmp_path / "pids").read_text().split())) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"initializer": lambda: {}["key"]}, KeyError, "in the pool's initializer"),
        ({"initializer": lambda: os._exit(1)}, joulepace.WorkerError, "died in the initializer"),
        ({"initializer": 3}, joulepace.InputError, "must be a function"),
        ({"initializer": print, "initargs": "ab"}, joulepace.InputError, "must be a tuple"),
    ],
)
def test_one_that_fails_is_reported_as_the_pool_opens(options, error, message):
    with pytest.raises(error, match=message):
        joulepace.Pool(1, isolate=True, **options)
