"""Runs a case from start to end."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import joulepace
from joulepace.qtm.case import load_case
from joulepace.qtm.potentials import Sech2
from joulepace.qtm.propagator import Propagator
from joulepace.qtm.result import Result, mean_and_width, particle_masses, probability_beyond


def run(
    case: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    pool: joulepace.Pool | None = None,
    schedule: str = "auto",
    particles: int | None = None,
    steps: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Result:
    """Propagate a wave packet.

    `case` is a TOML file, a mapping with the same keys, or None for the built-in case. Without a
    `pool` the run is serial. `progress(done, steps)` is called after each step.
    """
    settings = load_case(case, particles, steps)
    with contextlib.ExitStack() as stack:
        # A step checks its own results, and says more than NumPy's warnings would.
        stack.enter_context(np.errstate(all="ignore"))
        state = Propagator(settings, pool or stack.enter_context(joulepace.Pool(1)), schedule)
        masses = particle_masses(state.c)
        started_s = time.perf_counter()
        while state.steps < settings.steps:
            state.step()
            if progress:
                progress(state.steps, settings.steps)
        state.finish()
        seconds = time.perf_counter() - started_s
    mean_x, width = mean_and_width(state.x, masses)
    barrier = settings.potential if isinstance(settings.potential, Sech2) else None
    return Result(
        x=state.x,
        velocity=state.v,
        density=np.exp(2 * state.c),
        phase=state.s,
        time=settings.steps * settings.dt,
        steps=settings.steps,
        mean_x=mean_x,
        width=width,
        transmission=probability_beyond(barrier.xb, state.x, masses) if barrier else None,
        seconds=seconds,
        loops=tuple(loop.stats for loop in state.loops),
    )
