"""Saves a run's state in a file, from which it resumes as if it had never stopped.

The file is an `.npz` of plain arrays. The checksums of the zip format reveal damage.
"""

import contextlib
import dataclasses
import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import joulepace
from joulepace.common.files import replace_file
from joulepace.qtm.case import Case
from joulepace.qtm.history import RunHistory
from joulepace.qtm.propagator import PotentialFunction
from joulepace.qtm.space import ParticleState

log = logging.getLogger(__name__)

FORMAT = 1
DEFAULT_INTERVAL_S = 60.0
_STATE_FIELDS = ("x", "v", "c", "s", "potential")
# Potentials are compared to this relative tolerance, since machines round exp differently.
_POTENTIAL_TOLERANCE = 1e-9


def run_settings(
    case: Case, has_user_potential: bool, trajectory_every: int | None
) -> dict[str, Any]:
    """Return every setting that a resumed run must share with the first, by its key in the case."""
    settings = {key: getattr(case, key) for key in ("mass", "dt", "particles", "adaptive")}
    settings |= _flatten("initial", case.initial)
    if has_user_potential:
        settings["potential.kind"] = "a function"
    else:
        settings |= _flatten("potential", case.potential)
    settings |= {"particle_interval": case.bounds, "trajectory_every": trajectory_every}
    # The round trip turns tuples into lists, as reading them back from the file does.
    return dict(json.loads(json.dumps(settings)))


def _flatten(name: str, table: Any) -> dict[str, Any]:
    """Return the values of one of a case's tables under dotted keys, such as `initial.sigma`."""
    values = {f"{name}.kind": table.kind}
    for field in dataclasses.fields(table):
        # beta only repeats sigma.
        if field.name != "beta":
            key = field.metadata.get("key", field.name)
            values[f"{name}.{key}"] = getattr(table, field.name)
    return values


class Checkpoint:
    """A checkpoint file keeps a run's history, so that an interrupted run loses little work.

    Call `resume` first. Then step inside `saving()`, and call `write_if_due` after each step.
    """

    def __init__(
        self, path: Path, interval_s: float, settings: dict[str, Any], history: RunHistory
    ) -> None:
        self._path = path
        self._interval_s = interval_s
        self._settings = settings
        self._history = history
        self._written_s = time.monotonic()

    def resume(self, potential_function: PotentialFunction, steps: int) -> None:
        """Restore the history from the file, if it exists.

        A file that is damaged or belongs to another run raises `InputError`, and nothing changes.
        """
        if not self._path.exists():
            return
        saved = self._read()
        self._require_same_settings(saved["case"])
        if not self._has_valid_arrays(saved):
            raise self._damaged()
        done = int(saved["steps"])
        if done > steps:
            raise self._refusal(f"is at step {done}, past {steps}; ask for {done} steps or more")
        potential, slope = potential_function(saved["x"])
        difference = np.abs(potential - saved["potential"]).max()
        if difference > _POTENTIAL_TOLERANCE * np.abs(potential).max():
            raise self._refusal("belongs to a run with another potential; pass the same function")
        x, v, c, s = (np.ascontiguousarray(saved[name]) for name in "xvcs")
        state = ParticleState(done, x, v, c, s, potential, slope)
        self._history.restore(state, saved["trajectories"])
        log.info("resuming from %s at step %d of %d", self._path, done, steps)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Write the file on entry, to find out early if that fails, and however the block ends."""
        try:
            self._write()
        except OSError as error:
            raise joulepace.InputError(
                f"{self._path}: cannot be written: {error.strerror}; choose another checkpoint file"
            ) from None
        with _unwinding_on_sigterm():
            try:
                yield
            except KeyboardInterrupt:
                if self._try_write():
                    step = self._history.state.steps
                    log.info("%s holds step %d; run again to resume", self._path, step)
                raise
            except BaseException:
                self._try_write()
                raise
            self._try_write()

    def write_if_due(self) -> None:
        """Write the file if the interval has passed since the last attempt."""
        if time.monotonic() - self._written_s >= self._interval_s:
            self._try_write()

    def _try_write(self) -> bool:
        """Write the file, and return whether that worked. A full disk must not end the run."""
        try:
            self._write()
        except OSError as error:
            log.warning("%s keeps an earlier step, as writing failed: %s", self._path, error)
            return False
        return True

    def _write(self) -> None:
        state = self._history.state
        arrays: dict[str, Any] = {
            "format": FORMAT,
            "case": json.dumps(self._settings),
            "steps": state.steps,
            "trajectories": self._history.frames,
            **{name: getattr(state, name) for name in _STATE_FIELDS},
        }
        try:
            replace_file(self._path, lambda file: np.savez(file, **arrays))
        finally:
            self._written_s = time.monotonic()

    def _read(self) -> dict[str, Any]:
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise self._refusal(f"cannot be read: {error.strerror}; mend that") from None
        try:
            with file, np.load(file, allow_pickle=False) as archive:
                version = int(archive["format"])
                if version == FORMAT:
                    saved = {
                        name: archive[name] for name in ("steps", "trajectories", *_STATE_FIELDS)
                    }
                    return {**saved, "case": dict(json.loads(archive["case"].item()))}
        except MemoryError:
            raise
        # zipfile and NumPy raise a dozen kinds of error, according to which byte is wrong.
        except Exception:
            raise self._damaged() from None
        raise self._refusal(
            f"has format {version} and this joulepace reads {FORMAT}; upgrade joulepace"
        )

    def _require_same_settings(self, saved_settings: dict[str, Any]) -> None:
        for key, value in self._settings.items():
            saved_value = saved_settings.get(key)
            if saved_value != value:
                there = "not set" if saved_value is None else saved_value
                here = "not set" if value is None else value
                raise self._refusal(
                    f"belongs to another case: {key} is {there} there and {here} here; "
                    "use the same settings"
                )

    def _has_valid_arrays(self, saved: dict[str, Any]) -> bool:
        """Return whether the saved arrays have the shapes and types that this run's would."""
        steps = saved["steps"]
        if steps.shape or steps.dtype.kind != "i" or steps < 0:
            return False
        state = self._history.state
        shapes = {name: getattr(state, name).shape for name in _STATE_FIELDS}
        shapes["trajectories"] = (self._history.frame_count(int(steps)), *state.x.shape)
        return all(
            saved[name].shape == shape and saved[name].dtype == np.float64
            for name, shape in shapes.items()
        )

    def _damaged(self) -> Exception:
        return self._refusal("is damaged, or is not a QTM checkpoint; restore it from a copy")

    def _refusal(self, problem: str) -> Exception:
        return joulepace.InputError(
            f"{self._path}: {problem}, or name another checkpoint file to start afresh"
        )


class _Terminated(KeyboardInterrupt):
    """SIGTERM raises this in the main thread."""


def _raise_terminated(number: int, frame: FrameType | None) -> None:
    raise _Terminated


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the block as Ctrl-C does, and then end the process as it would have.

    By default SIGTERM ends Python with no clean-up, so the state would not be saved. A program's
    own handler is left alone, and only the main thread can install one.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # Process 1 of a container survives the signal, so the exception must end it.
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
