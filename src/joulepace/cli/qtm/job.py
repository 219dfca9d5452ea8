"""The process in which a controller runs a submitted case: `python -m ... FOLDER ADDR [KEYS]`."""

import contextlib
import fcntl
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from joulepace.cli.qtm.summary import summary
from joulepace.common.errors import JoulepaceError
from joulepace.common.files import load_record, replace_file, save_record
from joulepace.common.schema import as_text
from joulepace.pool.backends.base import NoWorkersError
from joulepace.pool.energy.objective import Objective
from joulepace.pool.pool import Pool
from joulepace.qtm import run
from joulepace.qtm.result import CrossingError, Result
from joulepace.wire import job_messages as runs
from joulepace.wire.job_messages import JobProgress, JobSpec

# A governed service on the same controller comes first.
NICENESS = 10
REPORT_S = 1.0


class Job:
    def __init__(self, folder: Path, endpoint: str, keys: str | None = None) -> None:
        self._folder = folder
        self._endpoint, self._keys = endpoint, keys
        self._order = load_record(folder / runs.ORDER_FILE, JobSpec, runs.FORMAT)
        self._pool: Pool
        self._steps_done = 0
        self._report_due_s = 0.0

    def run_to_end(self) -> None:
        problem = None
        try:
            try:
                result = self._run_when_staffed()
            except CrossingError as error:
                result, problem = error.result, as_text(error)
            self._steps_done = result.steps
            result.save(self._folder / runs.RESULT_FILE)
            goal = Objective.checked(self._order.objective, self._order.deadline_s)
            text = json.dumps(summary(result, goal, self._pool)).encode()
            replace_file(self._folder / runs.SUMMARY_FILE, lambda file: file.write(text))
        except (JoulepaceError, OSError, MemoryError) as error:
            problem = as_text(error) or "out of memory"
        self._report(JobProgress("failed" if problem else "done", self._steps_done, problem))

    def _run_when_staffed(self) -> Result:
        while True:
            try:
                return self._run()
            except NoWorkersError as error:
                self._report(JobProgress("waiting", self._steps_done, as_text(error)))
                time.sleep(REPORT_S)

    def _run(self) -> Result:
        order, case = self._order, None
        if order.case is not None:
            case = self._folder / "case.toml"
            case.write_text(order.case, encoding="utf-8")
        # The controller has made its own choice about keys already.
        with Pool.connect(
            self._endpoint,
            keys=self._keys,
            insecure=True,
            workers=order.workers,
            objective=order.objective,
            deadline_s=order.deadline_s,
        ) as self._pool:
            return run(
                case,
                pool=self._pool,
                schedule=order.schedule,
                particles=order.particles,
                steps=order.steps,
                progress=self._on_step,
                trajectory_every=order.trajectory_every,
                checkpoint=self._folder / "checkpoint.npz",
            )

    def _on_step(self, done: int, steps: int) -> None:
        self._steps_done = done
        if (now_s := time.monotonic()) >= self._report_due_s:
            self._report_due_s = now_s + REPORT_S
            # A full disk may well have room again by the end.
            with contextlib.suppress(OSError):
                self._report(JobProgress("running", done))

    def _report(self, progress: JobProgress) -> None:
        save_record(self._folder / runs.PROGRESS_FILE, progress, runs.FORMAT)


def _stop_with_controller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    folder = Path(sys.argv[1])
    os.nice(NICENESS)
    threading.Thread(target=_stop_with_controller, daemon=True).start()
    # The process of a controller that was killed may still be writing its checkpoint.
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    Job(folder, *sys.argv[2:]).run_to_end()


if __name__ == "__main__":
    main()
