"""Describes the public Python API of the installed joulepace."""

import inspect
import json
import operator
import tomllib

import numpy as np
from compat.facts import RELEASE_DATA, json_shape
from compat.processes import wait_for

import joulepace

from support.sysfs import Tree

SCHEDULES = (
    *("auto", "q-learning", "sarsa", "static", "ss", "fsc", "mfsc", "gss", "tss", "tfss", "tap"),
    *("fac", "fac2", "wf", "awf", "awf-b", "awf-c", "awf-d", "awf-e", "af", "maf", "fractiling"),
    *("sarsa alpha=0.2 gamma=0.5 epsilon=0.1", "wf weights=1,0.4", "tap mu=1 sigma=0.5 alpha=1.3"),
    *("fsc h=0.001 sigma=0.5", "fac mu=1 sigma=0.5", "GSS"),
)


def _signature(label, function):
    parameters = inspect.signature(function).parameters.values()
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{label} takes further arguments from position {position}"
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{label} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{label} takes {parameter.name} by keyword"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{label} defaults {parameter.name} to {parameter.default!r}"
    yield f"{label} requires {', '.join(required) or 'nothing'}"


def _attributes(label, value):
    """Describe the public attributes of an object that a program is handed."""
    for name in dir(value):
        if name.startswith("_") or hasattr(tuple, name):
            continue
        attribute = getattr(value, name)
        yield f"{label}.{name} exists"
        if inspect.isroutine(attribute):
            yield from _signature(f"{label}.{name}", attribute)
        for kind in (bool, int, float, str, tuple, list, dict, np.ndarray):
            if isinstance(attribute, kind):
                yield f"{label}.{name} is a {kind.__name__}"
    # A named tuple can be unpacked and indexed, so the order of its fields is public too.
    for position, name in enumerate(getattr(value, "_fields", ())):
        yield f"{label}[{position}] is {name}"


def _names():
    for name in joulepace.__all__:
        yield f"joulepace exports {name}"
    for name in ("Pool", "Pool.connect", "Pool.mpi", "measure", "qtm.run"):
        yield from _signature(name, operator.attrgetter(name)(joulepace))
    for name in ("JoulepaceError", "InputError", "WorkerError"):
        for base in getattr(joulepace, name).__mro__:
            yield f"{name} is a {base.__name__}"
    for base in (joulepace.Technique, joulepace.Selector):
        yield f"a {base.__name__} must define {', '.join(sorted(base.__abstractmethods__))}"


def _loop_objects():
    handed = {}

    class Halves(joulepace.Technique):
        def size(self, turn):
            handed["turn"] = turn
            return turn.remaining // 2

        def record(self, timing):
            handed["timing"] = timing

    class Always(joulepace.Selector):
        def choose(self):
            return Halves()

        def learn(self, run):
            handed["run"] = run

    with joulepace.Pool(2) as pool:
        loop = pool.loop(np.arange, schedule=Always())
        yield f"loop(n=16) gives {loop(n=16).sum()}"
        for schedule in SCHEDULES:
            rows = pool.loop(np.arange, schedule=schedule)(4)
            yield f"the schedule {schedule!r} gives {rows.tolist()}"
        handed["pool"] = pool
        handed["pool.stats"] = pool.stats
        handed["loop"] = loop
        handed["loop.stats"] = loop.stats
        handed["technique"] = Halves()
        handed["selector"] = Always()
        for label, value in handed.items():
            yield from _attributes(label, value)


def _measurement(folder):
    with joulepace.measure(root=Tree(folder / "board").root) as used:
        pass
    yield from _attributes("measurement", used)
    yield from _attributes("measurement.rails[]", used.rails[0])


def _qtm_results():
    """Run every kind of case. The figures show that each key has kept its meaning."""
    cases = tomllib.loads((RELEASE_DATA / "inputs/cases.toml").read_text())
    for name, case in cases.items():
        result = joulepace.qtm.run(case, trajectory_every=5)
        yield from _attributes("result", result)
        yield f"the case {name} has {len(result.x)} particles"
        for figure in ("time", "mean_x", "width", "mean_y", "width_y", "transmission"):
            if getattr(result, figure) is not None:
                yield f"the case {name} gives {figure} = {getattr(result, figure):.8f}"


def cluster_api(address, folder):
    """Describe what a program is handed, and what it saves, when a controller lends it workers."""
    with joulepace.Pool.connect(address, isolate=True) as pool:
        loop = pool.loop(np.arange, name="rows", schedule="gss")

        def step():
            loop(8)
            return loop.stats

        stats = wait_for(step, lambda stats: stats.energy_j, "a power reading")
        facts = {
            *_attributes("loop.stats", stats),
            *_attributes("pool.stats", pool.stats),
            *_attributes("pool.stats.nodes[]", pool.stats.nodes[0]),
        }
    pool.save_stats(folder / "stats.json")
    return facts | json_shape("save_stats", json.loads((folder / "stats.json").read_text()))


def python_api(folder):
    """Describe the public names, their signatures, and the objects that programs are handed."""
    return {*_names(), *_loop_objects(), *_measurement(folder), *_qtm_results()}
