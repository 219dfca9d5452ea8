"""Runs a case from start to end."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import joulepace
from joulepace.common.schema import NonNegative, check
from joulepace.qtm.adaptive import AdaptiveLine
from joulepace.qtm.case import Case, PlaneCase, load_case
from joulepace.qtm.checkpoint import DEFAULT_INTERVAL_S, Checkpoint, identity
from joulepace.qtm.history import History, TrajectoryEvery
from joulepace.qtm.packets import Field
from joulepace.qtm.potentials import Sech2
from joulepace.qtm.propagator import Landscape, Propagator, State, UnsoundError
from joulepace.qtm.result import CrossingError, Result, figures, probabilities
from joulepace.qtm.space import Space
from joulepace.qtm.space_1d import Line
from joulepace.qtm.space_2d import Plane
from joulepace.qtm.user_potential import OwnPotential


def run(
    case: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    pool: joulepace.Pool | None = None,
    schedule: str = "auto",
    particles: int | None = None,
    steps: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    potential: Callable[..., object] | None = None,
    trajectory_every: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_interval_s: float = DEFAULT_INTERVAL_S,
) -> Result:
    """Propagate a wave packet.

    `case` is a TOML file, a mapping with the same keys, or None for the built-in case. Without a
    `pool` the run is serial. `progress(done, steps)` is called after each step.

    `potential(x)`, or `potential(x, y)` in 2-D, replaces the case's. It takes arrays, and returns V
    or a tuple of V and its slope along each axis. Positions are kept every `trajectory_every`
    steps. The run resumes from the file `checkpoint` if that exists, and writes it every
    `checkpoint_interval_s` and however it ends.

    If trajectories cross, the `JoulepaceError` has the run so far as its `result`.
    """
    settings = load_case(case, particles, steps)
    every = check("trajectory_every", TrajectoryEvery | None, trajectory_every)
    interval_s = check("checkpoint_interval_s", NonNegative, checkpoint_interval_s)
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise joulepace.InputError(f"checkpoint: {checkpoint!r} is not valid; it must be a path")
    if not isinstance(pool, joulepace.Pool | None):
        raise joulepace.InputError(f"pool: {pool!r} is not valid; it must be a joulepace.Pool")
    if not (progress is None or callable(progress)):
        raise joulepace.InputError("progress: it must be a function: progress(done, steps)")
    landscape: Landscape = partial(_built_in, settings)
    if potential is not None:
        landscape = OwnPotential(potential, settings.initial.reach)

    with contextlib.ExitStack() as stack:
        pool = pool or stack.enter_context(joulepace.Pool(1))
        space = _space(settings, pool, schedule)
        propagator = Propagator(settings, space, landscape)
        history = History(propagator.start(), every, settings.steps)
        probability = probabilities(history.state.c, space.volumes)
        keeper = None
        if checkpoint is not None:
            same = identity(settings, potential is not None, every)
            keeper = Checkpoint(Path(checkpoint), interval_s, same, history)
            keeper.resume(landscape, settings.steps)
            stack.enter_context(keeper.kept())

        def after_step() -> None:
            if keeper:
                keeper.write_if_due()
            if progress:
                progress(history.state.steps, settings.steps)

        before, started_s = pool.stats, time.perf_counter()
        final, trouble = _propagate(propagator, history, settings.steps, pool, after_step)
        seconds, after = time.perf_counter() - started_s, pool.stats

    barrier = settings.potential if potential is None else None
    trajectories, trajectory_times = history.trajectories(settings.dt)
    with np.errstate(all="ignore"):
        result = Result(
            x=final.x,
            velocity=final.v,
            density=np.exp(2 * final.c),
            phase=final.s,
            probability=probability,
            time=final.steps * settings.dt,
            steps=final.steps,
            **figures(final.x, probability, barrier.xb if isinstance(barrier, Sech2) else None),
            trajectories=trajectories,
            trajectory_times=trajectory_times,
            seconds=seconds,
            **_usage(before, after),
            loops=tuple(loop.stats for loop in space.loops),
        )
    if trouble:
        error = CrossingError(trouble)
        error.result = result
        raise error
    return result


def _built_in(case: Case, x: Field) -> tuple[Field, Field]:
    with np.errstate(all="ignore"):
        return case.potential.at(x, case.mass)


def _space(case: Case, pool: joulepace.Pool, schedule: str) -> Space:
    if isinstance(case, PlaneCase):
        return Plane(case, pool, schedule)
    return (AdaptiveLine if case.adaptive else Line)(case, pool, schedule)


def _propagate(
    propagator: Propagator,
    history: History,
    steps: int,
    pool: joulepace.Pool,
    after_step: Callable[[], None],
) -> tuple[State, str | None]:
    """The last sound state, finished, and what went wrong after it."""
    try:
        while history.state.steps < steps:
            with pool.step():
                history.add(propagator.step(history.state))
            after_step()
        return propagator.finish(history.state), None
    except UnsoundError as error:
        trouble = str(error)
    # The latest positions may be too tangled to fit. Those before them were fitted once already.
    for _ in range(2):
        with contextlib.suppress(UnsoundError):
            return propagator.finish(history.state), trouble
        history.take_back()
    return history.state, trouble


def _usage(before: Any, after: Any) -> dict[str, Any]:
    """From a pool's `stats`. The pool may have served others before."""
    earlier_j = {node.name: node.energy_j or 0.0 for node in before.nodes}
    nodes = tuple(
        node
        if node.energy_j is None
        else dataclasses.replace(
            node, energy_j=max(0.0, node.energy_j - earlier_j.get(node.name, 0))
        )
        for node in after.nodes
    )
    return {
        "energy_j": after.energy_j and sum(node.energy_j for node in nodes),
        "basis": after.basis,
        "nodes": nodes,
        "late_steps": after.late_steps - before.late_steps,
        "problems": after.problems,
    }
