"""A run's state in a file, from which it goes on as if it had never stopped.

The file is an `.npz` of plain arrays. The checksums of the zip format reveal damage.
"""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import joulepace
from joulepace.common.files import replace_file
from joulepace.qtm.case import Case
from joulepace.qtm.history import History
from joulepace.qtm.propagator import Landscape, State
from joulepace.qtm.termination import unwinding_on_sigterm

log = logging.getLogger(__name__)

FORMAT = 1
DEFAULT_INTERVAL_S = 60.0
_FIELDS = ("x", "v", "c", "s", "potential")
# Machines differ in the last bits of exp and its like.
_SAME_POTENTIAL = 1e-9


def identity(case: Case, own_potential: bool, trajectory_every: int | None) -> dict[str, Any]:
    """Every setting that a resumed run must share with the first, by its key in the case."""
    found = {key: getattr(case, key) for key in ("mass", "dt", "particles", "adaptive")}
    found |= _table("initial", case.initial)
    found |= (
        {"potential.kind": "a function"} if own_potential else _table("potential", case.potential)
    )
    found |= {"particle_interval": case.ends, "trajectory_every": trajectory_every}
    # As it will come back from the file, with lists for tuples.
    return dict(json.loads(json.dumps(found)))


def _table(name: str, table: Any) -> dict[str, Any]:
    # beta only repeats sigma.
    fields = [field for field in dataclasses.fields(table) if field.name != "beta"]
    values = {field.metadata.get("key", field.name): getattr(table, field.name) for field in fields}
    return {f"{name}.{key}": value for key, value in {"kind": table.kind, **values}.items()}


class Checkpoint:
    def __init__(
        self, path: Path, interval_s: float, settings: dict[str, Any], history: History
    ) -> None:
        self._path = path
        self._interval_s = interval_s
        self._settings = settings
        self._history = history
        self._written_s = time.monotonic()

    def resume(self, landscape: Landscape, steps: int) -> None:
        """Bring the history to where the file is, if there is one. A refusal changes nothing."""
        if not self._path.exists():
            return
        saved = self._read()
        self._require_same(saved["case"])
        if not self._is_whole(saved):
            raise self._damaged()
        done = int(saved["steps"])
        if done > steps:
            raise self._refusal(f"is at step {done}, past {steps}; ask for {done} steps or more")
        potential, slope = landscape(saved["x"])
        if np.abs(potential - saved["potential"]).max() > _SAME_POTENTIAL * np.abs(potential).max():
            raise self._refusal("belongs to a run with another potential; pass the same function")
        state = State(done, saved["x"], saved["v"], saved["c"], saved["s"], potential, slope)
        self._history.restore(state, saved["trajectories"])
        log.info("resuming from %s at step %d of %d", self._path, done, steps)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Write now, which shows early that we can, and again however the block ends."""
        try:
            self._write()
        except OSError as error:
            raise joulepace.InputError(
                f"{self._path}: cannot be written: {error.strerror}; choose another checkpoint file"
            ) from None
        with unwinding_on_sigterm():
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
        if time.monotonic() - self._written_s >= self._interval_s:
            self._try_write()

    def _try_write(self) -> bool:
        """A full disk should not cost the run itself."""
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
            **{name: getattr(state, name) for name in _FIELDS},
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
                    saved = {name: archive[name] for name in ("steps", "trajectories", *_FIELDS)}
                    return {**saved, "case": dict(json.loads(archive["case"].item()))}
        except MemoryError:
            raise
        # zipfile and NumPy raise a dozen kinds between them, according to which byte is wrong.
        except Exception:
            raise self._damaged() from None
        raise self._refusal(
            f"has format {version} and this joulepace reads {FORMAT}; upgrade joulepace"
        )

    def _require_same(self, settings: dict[str, Any]) -> None:
        for key, ours in self._settings.items():
            if (theirs := settings.get(key)) != ours:
                there, here = ("not set" if each is None else each for each in (theirs, ours))
                raise self._refusal(
                    f"belongs to another case: {key} is {there} there and {here} here; "
                    "use the same settings"
                )

    def _is_whole(self, saved: dict[str, Any]) -> bool:
        steps, like, every = saved["steps"], self._history.state, self._history.every
        if steps.shape or steps.dtype.kind != "i" or steps < 0:
            return False
        shapes = {name: getattr(like, name).shape for name in _FIELDS}
        shapes["trajectories"] = (int(steps) // every + 1 if every else 0, *like.x.shape)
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
