"""Runs a case from start to end."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import joulepace
from joulepace.common.schema import NonNegative, check
from joulepace.qtm.accuracy import AccuracyCheck, warning_for
from joulepace.qtm.adaptive import AdaptiveLineSpace
from joulepace.qtm.barrier import find_barrier
from joulepace.qtm.case import Case, PlaneCase, load_case
from joulepace.qtm.checkpoint import DEFAULT_INTERVAL_S, Checkpoint, run_settings
from joulepace.qtm.history import RunHistory, TrajectoryEvery
from joulepace.qtm.in_place import InPlaceLineSpace, InPlacePlaneSpace
from joulepace.qtm.packets import Field, Signed
from joulepace.qtm.potentials import Sech2
from joulepace.qtm.propagator import InvalidStepError, PotentialFunction, Propagator
from joulepace.qtm.result import CrossingError, Result, packet_statistics, probabilities
from joulepace.qtm.space import ParticleState, Space
from joulepace.qtm.space_1d import LineSpace
from joulepace.qtm.space_2d import PlaneSpace
from joulepace.qtm.user_potential import UserPotential

log = logging.getLogger(__name__)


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
    barrier_x: float | None = None,
) -> Result:
    """Propagate a wave packet by the quantum trajectory method.

    The final state is bit-identical for every pool and schedule, and after any resumption. It is
    compared with an independent solution, and a warning is logged if it cannot be trusted.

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
        barrier_x: The value of x beyond which the packet counts as transmitted. By default it is
            the centre of a `sech2` potential, or the last peak of `potential` ahead of the packet.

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
    barrier_x = check("barrier_x", Signed | None, barrier_x)
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise joulepace.InputError(f"checkpoint: {checkpoint!r} is not valid; it must be a path")
    if not isinstance(pool, joulepace.Pool | None):
        raise joulepace.InputError(f"pool: {pool!r} is not valid; it must be a joulepace.Pool")
    if not (progress is None or callable(progress)):
        raise joulepace.InputError("progress: it must be a function: progress(done, steps)")
    potential_function: PotentialFunction = partial(_built_in_potential, settings)
    barrier = None
    if potential is not None:
        potential_function = UserPotential(
            potential, settings.initial.half_extent, settings.particles
        )
    elif isinstance(settings.potential, Sech2):
        barrier = settings.potential

    with contextlib.ExitStack() as stack:
        if pool is None:
            pool = stack.enter_context(joulepace.Pool.threads(1))
        space = _make_space(settings, pool, schedule, barrier)
        propagator = Propagator(settings, space, potential_function)
        history = RunHistory(propagator.start(), every, settings.steps)
        probability = probabilities(history.state.c, space.volumes)
        accuracy_check = AccuracyCheck(settings, space.stencil, probability)
        checkpoint_file = None
        if checkpoint is not None:
            must_match = run_settings(settings, potential is not None, every)
            checkpoint_file = Checkpoint(Path(checkpoint), interval_s, must_match, history)
            checkpoint_file.resume(potential_function, settings.steps)
            stack.enter_context(checkpoint_file.saving())

        def after_step() -> None:
            if history.state.steps % accuracy_check.every == 0:
                accuracy_check.keep(history.state)
            if checkpoint_file:
                checkpoint_file.write_if_due()
            if progress:
                progress(history.state.steps, settings.steps)

        stats_before = pool.stats
        started_s = time.perf_counter()
        final, failure = _propagate(propagator, history, settings.steps, pool, after_step)
        seconds = time.perf_counter() - started_s
        stats_after = pool.stats

    reached = np.concatenate((space.origins, final.x)).reshape(2 * settings.particles, -1)
    potential_at = partial(_potential_at, potential_function, reached)
    if barrier_x is None and barrier:
        barrier_x = barrier.xb
    elif barrier_x is None and potential is not None:
        barrier_x = find_barrier(potential_at, *np.split(reached, 2))
    accuracy = accuracy_check.judge(final, potential_at, barrier_x)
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
            barrier_x=barrier_x,
            accuracy=accuracy,
        )
    if not accuracy.trusted:
        log.warning("%s", warning_for(accuracy))
    if failure:
        raise CrossingError(failure, result)
    return result


def _built_in_potential(case: Case, x: Field) -> tuple[Field, Field]:
    with np.errstate(all="ignore"):
        return case.potential.evaluate(x, case.mass)


def _potential_at(function: PotentialFunction, reached: Field, points: Field) -> Field:
    """Return V at rows of positions, which may lie far from those that particles have reached."""
    if isinstance(function, UserPotential):
        return function.values_at(points, reached)
    return function(points[:, 0] if points.shape[1] == 1 else points)[0]


def _make_space(case: Case, pool: joulepace.Pool, schedule: str, barrier: Sech2 | None) -> Space:
    if pool.uses_threads:
        if isinstance(case, PlaneCase):
            return InPlacePlaneSpace(case, pool, schedule, barrier)
        return InPlaceLineSpace(case, pool, schedule, barrier)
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
