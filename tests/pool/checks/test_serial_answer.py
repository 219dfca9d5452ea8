"""A loop returns what the serial call would, or it says that it cannot."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.programs import build_library, run_program

pytestmark = pytest.mark.slow

RANDOM_STATE = Path(__file__).parent.parent / "programs/random_state.py"
LIBRARY = """
    import ctypes
    lib = ctypes.CDLL("./libstate.so")
    lib.get_scale.restype = ctypes.c_double
    lib.set_scale.argtypes = [ctypes.c_double]
    lib.fill.argtypes = [np.ctypeslib.ndpointer(float), ctypes.c_long, ctypes.c_long]
    lib.fill.restype = None
    def scales(start, stop):
        return [lib.get_scale()] * (stop - start)
"""


@pytest.fixture
def folder(tmp_path):
    build_library(tmp_path)
    return tmp_path


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_never_differ_in_silence(folder, seed):
    options = json.dumps({"workers": 2, "isolate": seed % 2 == 1})
    command = [sys.executable, RANDOM_STATE, str(seed), options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["right"] > 100
    assert outcomes.get("right, told", 0) + outcomes.get("wrong, told", 0) > 0
    # A caller that may compute falls back on that.
    assert seed % 2 or "wrong, told" not in outcomes


def test_state_in_a_c_library_gives_the_serial_rows_and_a_warning_whenever_it_changes(folder):
    main = """
    with joulepace.Pool(2) as pool:
        loop = pool.loop(scales, schedule="static")
        assert all(loop(100) == [1] * 100 for _ in range(500)) and not said
        lib.set_scale(2)
        assert all(loop(100) == [2] * 100 for _ in range(50))
        assert 1 <= len(said) <= 6 and "such as that of lib;" in said[0], said
    """
    run_program(folder, LIBRARY + main)


def test_an_initializer_sets_that_state_up_also_in_a_replaced_worker(folder):
    main = """
    with joulepace.Pool(2, initializer=lib.set_scale, initargs=(3,)) as pool:
        def fail_in_the_caller(start, stop):
            return time.sleep(100) if start == 0 else 1 / 0
        try:
            pool.loop(fail_in_the_caller, schedule="static")(2)
        except ZeroDivisionError:
            assert (pool.loop(scales, schedule="static")(4), said) == ([3] * 4, [])
        else:
            assert False
    """
    run_program(folder, LIBRARY + main)


def test_a_worker_that_has_lost_such_state_is_noticed(folder):
    main = """
    with joulepace.Pool(2) as pool:
        pool.loop(lambda a, b: [lib.set_scale(3)], schedule="static")(2)
        loop = pool.loop(scales, schedule="static")
        assert (loop(4), said) == ([3] * 4, [])
        os.kill(worker := pool.loop(lambda a, b: [os.getpid()], schedule="static")(2)[0], 9)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        # Calls look for workers that have gone only every quarter of a second.
        time.sleep(0.3)
        assert loop(4) == [3] * 4 and len(said) == 1
    """
    run_program(folder, LIBRARY + main)


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_each_kind_of_lost_write_is_named_whatever_the_size(folder, size):
    main = """
    import model
    n = int(sys.argv[1])
    G, results, count = np.zeros(n), [], 0
    class Field:
        def __init__(self):
            self.u = np.zeros(n)
        def step(self, start, stop):
            self.u[start:stop] += 1
    def on_global(start, stop):
        G[start:stop] += 1
    def append(start, stop):
        results.append(start)
    def counting(start, stop):
        global count
        count += 1
    with joulepace.Pool(2) as pool:
        for name, body, *args in [
            ("G", on_global),
            ("self.u", Field().step),
            ("model.TOTALS", model.body),
            ("results", append),
            ("count", counting),
            ("x", lambda a, b, x: lib.fill(x, a, b), np.zeros(n)),
            ("x", lambda a, b, x: np.add.at(x, [a], 1), np.zeros(n)),
        ]:
            said.clear()
            try:
                pool.loop(body, schedule="static")(n, *args)
            except ValueError as error:
                # Some releases of NumPy refuse the last one themselves.
                assert name == "x" and "read-only" in str(error)
            else:
                assert len(said) == 1 and f"changes `{name}` in a worker" in said[0], (name, said)
    """
    model = "TOTALS = {}\ndef body(start, stop):\n    TOTALS[start] = stop"
    run_program(folder, LIBRARY + main, str(size), model=model)


def test_seeded_generators_are_warned_of_and_unseeded_ones_are_not(folder):
    main = """
    import random, model
    def told(body):
        said.clear()
        loop = pool.loop(body, schedule="static")
        for _ in range(5):
            loop(40)
        return [text.split("`")[1] for text in said]
    def from_numpy(a, b): return np.random.rand(b - a)
    def from_python(a, b): return [random.random() for _ in range(a, b)]
    with joulepace.Pool(2) as pool:
        assert told(from_numpy) == told(from_python) == []
        assert told(lambda a, b: np.random.default_rng().integers(2, size=b - a)) == []
        assert told(model.sample) == ["model.rng"]
        getattr(np.random, "se" + "ed".lower())(1)
        assert told(from_numpy) == ["numpy.random"]
        exec("random.seed(1); found = told(from_python)")
        assert found == ["random"]
    """
    model = """
    import numpy as np
    rng = np.random.default_rng(1)
    def sample(a, b): return rng.random(b - a)
    """
    run_program(folder, main, model=model)


def test_last_digits_and_ranges_and_clocks_raise_no_alarm(folder):
    main = """
    matrix = np.random.default_rng(0).normal(size=(300, 300))
    caller = os.readlink("/proc/self")
    def last_digit(a, b):
        return np.full(b - a, 1 + 4e-16 * (os.readlink("/proc/self") == caller))
    for isolate in (False, True):
        with joulepace.Pool(2, isolate=isolate) as pool:
            for body in [
                last_digit,
                lambda a, b: matrix[a:b] @ matrix,
                lambda a, b: [b - a] * (b - a),
                lambda a, b: [time.perf_counter()] * (b - a),
                lambda a, b: [(os.getpid(), f"pid {os.getpid()}", np.nan)] * (b - a),
                lambda a, b: np.gradient(np.arange(a, b)),
            ]:
                loop = pool.loop(body, schedule="static")
                for _ in range(5):
                    loop(300)
    assert not said, said
    """
    run_program(folder, main)


def test_what_cannot_be_sent_is_named(folder):
    main = """
    import sqlite3, threading, types, pytest, model
    lock, database = threading.Lock(), sqlite3.connect(":memory:")
    settings = types.SimpleNamespace(files={"log": open(os.devnull, "w")})
    with joulepace.Pool(2) as pool:
        for name, body, *args in [
            ("lock, a lock,", lambda a, b: [lock.locked()]),
            ("database, a Connection,", lambda a, b: [database.total_changes]),
            ("settings.files['log'], a TextIOWrapper,", lambda a, b: [bool(settings)]),
            ("guard[1], a lock,", lambda a, b, guard: [0], (0, lock)),
        ]:
            with pytest.raises(joulepace.InputError) as raised:
                pool.loop(body, schedule="static")(2, *args)
            assert str(raised.value).startswith(f"{name} cannot be sent"), raised.value
        with pytest.raises(joulepace.InputError, match="item 3, a lock,"):
            pool.map(id, [0, 1, 2, lock])
        # A worker has its own of what a module makes as it is imported.
        assert (pool.loop(model.body, schedule="static")(2), said) == ([False] * 2, [])
    """
    model = "import threading\nlock = threading.Lock()\ndef body(a, b): return [lock.locked()]"
    run_program(folder, main, model=model)


def test_objects_keep_their_identity_among_variables_and_arguments(folder):
    main = """
    import model
    class Material: pass
    STEEL, WOOD, UNSET = Material(), Material(), object()
    DENSITY = {STEEL: 8, WOOD: 1}
    def density(material, factor=UNSET):
        return DENSITY[material] if factor is UNSET else None
    with joulepace.Pool(2, isolate=True) as pool:
        assert pool.loop(lambda a, b, m: [density(m)], schedule="static")(2, STEEL) == [8, 8]
        assert pool.map(density, [WOOD, STEEL, WOOD]) == [1, 8, 1]
        loop = pool.loop(model.body, schedule="static")
        assert loop(2, model.FAST) == [(False, True)] * 2
        model.options["mode"] = model.FAST
        assert loop(2, model.FAST) == [(True, True)] * 2
    assert not said, said
    """
    model = """
    FAST = object()
    options = {"mode": None}
    def body(a, b, mode): return [(options["mode"] is FAST, mode is FAST)]
    """
    run_program(folder, main, model=model)


def test_edited_code_is_never_mixed_with_the_old(folder):
    main = """
    import importlib, pathlib, model
    sys.dont_write_bytecode = True
    path = pathlib.Path("model.py")
    path.write_text(path.read_text().replace("1", "20"))
    with joulepace.Pool(2) as pool:
        body = model.body
        loop = pool.loop(body, schedule="static")
        assert loop(2) == [1, 1]
        # This is what IPython's %autoreload does.
        path.write_text("def helper(): return 300\\ndef body(a, b): return [helper()]")
        body.__code__ = importlib.reload(model).body.__code__
        assert loop(2) == [300, 300]
    assert not said, said
    """
    run_program(folder, main, model="def body(a, b): return [1]")


def test_a_cache_in_the_script_and_modules_that_read_arguments_or_come_from_a_path(folder):
    main = """
    import functools, importlib.util, config
    @functools.lru_cache(maxsize=None)
    def fibonacci(k): return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)
    spec = importlib.util.spec_from_file_location("job.py", "job.py")
    job = sys.modules["job.py"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(job)
    with joulepace.Pool(2, isolate=True) as pool:
        assert pool.map(fibonacci, [10, 80]) == [55, fibonacci(80)]
        assert pool.map(lambda _: config.steps, [0, 1]) == ["7", "7"]
        assert pool.map(job.double, [1, 2]) == [2, 4]
    """
    modules = {"config": "import sys\n_, steps = sys.argv", "job": "def double(x): return 2 * x"}
    run_program(folder, main, "7", **modules)


def test_each_log_line_reaches_each_file_once_and_warning_filters_hold(folder):
    main = """
    import logging, pathlib, pytest, model
    logging.basicConfig(filename="run.log", level=logging.INFO)
    with joulepace.Pool(2) as pool:
        pool.loop(model.body, schedule="static")(40)
        for name in ("run.log", "model.log"):
            assert len(pathlib.Path(name).read_text().splitlines()) == 40, name
    with joulepace.Pool(2, isolate=True) as pool:
        warnings.filterwarnings("ignore", "did not", UserWarning)
        pool.map(warnings.warn, ["did not converge", "is odd"])
        assert said == ["is odd"]
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(RuntimeWarning, match="invalid value"):
            pool.map(np.sqrt, [1, -1])
    """
    model = """
    import logging
    log = logging.getLogger("model")
    log.addHandler(logging.FileHandler("model.log"))
    def body(a, b): return [log.info("row %d", row) for row in range(a, b)]
    """
    run_program(folder, main, model=model)


def test_numba_with_a_fixed_signature_a_typed_list_and_a_shared_array(folder):
    main = """
    import numba, numba.typed
    @numba.njit("f8[:](i8, i8, f8[:])")
    def doubled(a, b, x): return 2 * x[a:b]
    @numba.njit
    def fill(a, b, out, values):
        for i in range(a, b): out[i] = values[i]
    for workers in (1, 2):
        with joulepace.Pool(workers) as pool:
            assert pool.loop(doubled, schedule="static")(4, np.ones(4)).tolist() == [2] * 4
            out = pool.shared(np.zeros(4))
            pool.loop(fill, schedule="static")(4, out, numba.typed.List([1.0, 2.0, 3.0, 4.0]))
            assert out.tolist() == [1, 2, 3, 4]
    assert not said, said
    """
    run_program(folder, main)


def test_maps_and_shared_loops_which_cannot_be_repeated_get_the_state_too(folder):
    main = """
    import model
    OPTIONS = {"dt": 1}
    def set_up():
        OPTIONS["pid"] = os.getpid()
    def read(_):
        return model.read(), OPTIONS["dt"], OPTIONS["pid"] == os.getpid()
    with joulepace.Pool(2, initializer=set_up) as pool:
        out = pool.shared(np.zeros(4))
        fill = pool.loop(lambda a, b: out[a:b].fill(model.locked.dt), schedule="static")
        for value in (1, 2, 3):
            model.change(value)
            OPTIONS["dt"] = value
            fill(4)
            assert (pool.map(read, range(8)), out.tolist()) == ([read(0)] * 8, [value] * 4)
    assert not said, said
    """
    model = """
    import functools, threading, time, types
    import numpy as np
    K = 0
    locked = types.SimpleNamespace(dt=0, lock=threading.Lock())
    @functools.cache
    def table(): return K
    class Meta(type):
        k = property(lambda cls: K2)
    class Lossy(metaclass=Meta):
        def __init__(self): self.lock, self.loaded = threading.Lock(), time.time()
        def __getstate__(self): return {"loaded": self.loaded}
    class Quantity(np.ndarray): pass
    lossy, length = Lossy(), np.ones(2).view(Quantity)
    @functools.singledispatch
    def describe(value): return 0
    def change(value):
        global K, K2
        K = K2 = locked.dt = length.unit = value
        table.cache_clear()
        describe.register(int, lambda _: value)
    def read():
        with lossy.lock:
            return locked.dt, table(), Lossy.k, length.unit, describe(0)
    """
    run_program(folder, main, model=model)


def test_ordinary_scripts_get_no_false_alarm_and_no_error_from_an_earlier_call(folder):
    main = """
    import functools, random, scipy.sparse
    class Grid:
        @functools.cached_property
        def x(self): return np.arange(5)
    def reseeded(index):
        np.random.seed(index), random.seed(index)
        return np.random.rand() + random.random()
    A = scipy.sparse.random(30, 30, 0.2, "csr", random_state=0)
    B, grid, f = A @ A, Grid(), 2
    with joulepace.Pool(2, isolate=True) as pool:
        assert pool.map(reseeded, range(8)) == list(map(reseeded, range(8)))
        pool.map(lambda row: B.max() + abs(B)[row].sum() + grid.x[0], range(8))
        assert pool.map(lambda _: f, [0]) == [2]
        f = open(os.devnull)
        assert pool.map(abs, [-1]) == [1]
    assert not said, said
    """
    run_program(folder, main)
