"""These fixtures give the web tests a controller's state to show."""

import math
import time
import types

import pytest

from joulepace.controller.store.database import open_store
from joulepace.wire.job_messages import JobStatus

from support.web import AWKWARD, Scene


@pytest.fixture(scope="session")
def varied(tmp_path_factory):
    """Make a snapshot and a state file with three services, and a node in each kind of trouble."""
    state = tmp_path_factory.mktemp("varied") / "state.db"
    with open_store(state) as store:
        scene = Scene(store)
        now_s = time.time()
        users = [8] * 14 + [14] * 14 + [22] * 4 + [11] * 3
        scene.service("blog", "isit-tql", [scene.node("a")], users, now_s)
        users = [round(20 + 10 * math.sin(index)) for index in range(5)]
        hot = scene.node("hot")
        scene.service("shop", "model", [hot], users, now_s)
        scene.service("new", "pid", [scene.node("lost")], [], now_s)
        for _ in range(3):
            scene.advance_clock(1)
            scene.report(hot, 200_000, temperature_c=91.0)
        scene.fleet.set_offline(scene.fleet.nodes["lost"])
        nothing = dict.fromkeys(["power_w", "energy_j", "temperature_c"])
        scene.node("odd", AWKWARD, 4, problems=(AWKWARD,), freqs_khz=(None, None), **nothing)
        snapshot = scene.snapshot((JobStatus("0123abcd", "failed", 501, 1000, 420, AWKWARD),))
    return types.SimpleNamespace(state=state, snapshot=snapshot)
