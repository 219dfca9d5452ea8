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
from joulepace.qtm.adaptive import AdaptiveLineSpace
from joulepace.qtm.case import Case, PlaneCase, load_case
from joulepace.qtm.checkpoint import DEFAULT_INTERVAL_S, Checkpoint, run_settings
from joulepace.qtm.history import RunHistory, TrajectoryEvery
from joulepace.qtm.packets import Field
from joulepace.qtm.potentials import Sech2
from joulepace.qtm.propagator import InvalidStepError, ParticleState, PotentialFunction, Propagator
from joulepace.qtm.result import CrossingError, Result, packet_statistics, probabilities
from joulepace.qtm.space import Space
from joulepace.qtm.space_1d import LineSpace
from joulepace.qtm.space_2d import PlaneSpace
from joulepace.qtm.user_potential import UserPotential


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
    """Propagate a wave packet by the quantum trajectory method.

    The final state is bit-identical for every pool and schedule, and after any resumption.

    Args:
        case: The path of a TOML case file, or a mapping with the same keys. By default a Gaussian
            packet meets an Eckart barrier.
        pool: The pool that computes the three loops of each step. It is left open. By default the
            run is serial.
        schedule: The technique of those loops, or a selector that learns one for each.
        particles: The number of particles, in place of the case's. It is from 11 (200 in 2-D) to
            10,000,000.
        steps: The number of steps, in place of the case's. It includes those that a checkpoint
            already holds.
        progress: A function that is called as `progress(done, steps)` after each step.
        potential: A function `potential(x)`, or `potential(x, y)` in 2-D, in place of the case's
            potential. It takes arrays, and returns V or a tuple of V and its slope along each
            axis. Without slopes, central differences are used. It runs in the calling process.
        trajectory_every: Keep the positions at step 0, at every multiple of this many steps, and
            at the last step. By default no trajectories are kept.
        checkpoint: A file that keeps the run's state. The run resumes from it if it exists, and
            writes it periodically and however the run ends, also on Ctrl-C or SIGTERM.
        checkpoint_interval_s: The seconds between writes of `checkpoint`. With 0, it is written
            after every step.

    Returns:
        The final state, its statistics, and the time and energy that the run took.

    Raises:
        InputError: An argument or the case is not valid; the run would not fit in memory;
            `potential` returned something other than finite real arrays; or the checkpoint cannot
            be read or written at the start, is damaged, or belongs to another run.
        WorkerError: The pool's workers failed.
        JoulepaceError: Trajectories crossed. The error's `result` is a `Result` that holds the run
            up to its last valid step.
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
    potential_function: PotentialFunction = partial(_built_in_potential, settings)
    if potential is not None:
        potential_function = UserPotential(potential, settings.initial.half_extent)

    with contextlib.ExitStack() as stack:
        if pool is None:
            pool = stack.enter_context(joulepace.Pool(1))
        space = _make_space(settings, pool, schedule)
        propagator = Propagator(settings, space, potential_function)
        history = RunHistory(propagator.start(), every, settings.steps)
        probability = probabilities(history.state.c, space.volumes)
        checkpoint_file = None
        if checkpoint is not None:
            must_match = run_settings(settings, potential is not None, every)
            checkpoint_file = Checkpoint(Path(checkpoint), interval_s, must_match, history)
            checkpoint_file.resume(potential_function, settings.steps)
            stack.enter_context(checkpoint_file.saving())

        def after_step() -> None:
            if checkpoint_file:
                checkpoint_file.write_if_due()
            if progress:
                progress(history.state.steps, settings.steps)

        stats_before = pool.stats
        started_s = time.perf_counter()
        final, failure = _propagate(propagator, history, settings.steps, pool, after_step)
        seconds = time.perf_counter() - started_s
        stats_after = pool.stats

    barrier_x = None
    if potential is None and isinstance(settings.potential, Sech2):
        barrier_x = settings.potential.xb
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
            **packet_statistics(final.x, probability, barrier_x),
            trajectories=trajectories,
            trajectory_times=trajectory_times,
            seconds=seconds,
            **_usage_between(stats_before, stats_after),
            loops=tuple(loop.stats for loop in space.loops),
        )
    if failure:
        raise CrossingError(failure, result)
    return result


def _built_in_potential(case: Case, x: Field) -> tuple[Field, Field]:
    with np.errstate(all="ignore"):
        return case.potential.evaluate(x, case.mass)


def _make_space(case: Case, pool: joulepace.Pool, schedule: str) -> Space:
    if isinstance(case, PlaneCase):
        return PlaneSpace(case, pool, schedule)
    if case.adaptive:
        return AdaptiveLineSpace(case, pool, schedule)
    return LineSpace(case, pool, schedule)


def _propagate(
    propagator: Propagator,
    history: RunHistory,
    steps: int,
    pool: joulepace.Pool,
    after_step: Callable[[], None],
) -> tuple[ParticleState, str | None]:
    """Step to the end. Return the last valid state, and the message of any step that failed."""
    try:
        while history.state.steps < steps:
            with pool.step():
                history.add(propagator.step(history.state))
            after_step()
        return propagator.finish(history.state), None
    except InvalidStepError as error:
        failure = str(error)
    # The latest positions may be too tangled to fit. Those before them were fitted once already.
    for _ in range(2):
        with contextlib.suppress(InvalidStepError):
            return propagator.finish(history.state), failure
        history.undo_step()
    return history.state, failure


def _usage_between(before: Any, after: Any) -> dict[str, Any]:
    """Return what was used between two readings of `Pool.stats`, under its names in `Result`.

    The pool may have done other work before the run, so its totals are not the run's.
    """
    earlier_j = {node.name: node.energy_j or 0.0 for node in before.nodes}
    nodes = []
    for node in after.nodes:
        if node.energy_j is None:
            nodes.append(node)
        else:
            used_j = max(0.0, node.energy_j - earlier_j.get(node.name, 0))
            nodes.append(dataclasses.replace(node, energy_j=used_j))
    energy_j = after.energy_j
    if energy_j:
        energy_j = sum(node.energy_j for node in nodes)
    return {
        "energy_j": energy_j,
        "basis": after.basis,
        "nodes": tuple(nodes),
        "late_steps": after.late_steps - before.late_steps,
        "problems": after.problems,
    }
