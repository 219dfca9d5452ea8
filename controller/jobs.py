"""Holds submitted runs. Each has a folder and a process of its own, and survives a restart."""

import contextlib
import hmac
import logging
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import load_record, save_record
from joulepace.common.process import describe_exit
from joulepace.common.schema import as_text
from joulepace.wire import job_messages as runs
from joulepace.wire.job_messages import (
    Collect,
    JobProgress,
    JobReply,
    JobRequest,
    JobSpec,
    JobStatus,
    Submit,
)
from joulepace.wire.user_key import UserKey, key_path

log = logging.getLogger(__name__)

MAX_RUNNING = 4
MAX_KEPT = 200
# For a run to write its checkpoint when the controller stops.
EXIT_S = 5.0


@dataclass
class _Run:
    folder: Path
    order: JobSpec
    progress: JobProgress
    process: subprocess.Popen[bytes] | None = None

    def status(self) -> JobStatus:
        order, progress = self.order, self.progress
        figures = order.particles, order.steps, progress.steps_done
        return JobStatus(self.folder.name, progress.state, *figures, progress.problem)

    def read_progress(self) -> None:
        if (self.folder / runs.PROGRESS_FILE).exists():
            self.progress = load_record(self.folder / runs.PROGRESS_FILE, JobProgress, runs.FORMAT)


class JobQueue:
    def __init__(self, folder: Path, endpoint: str, keys: str | None) -> None:
        """A run borrows workers at `endpoint`, as any program does."""
        self._folder = folder
        self._arguments = [endpoint, *([keys] if keys else [])]
        self._needs_proof = keys is None
        self._runs: dict[str, _Run] = {}
        for path in sorted(folder.glob(f"*/{runs.ORDER_FILE}"), key=lambda p: p.stat().st_mtime):
            try:
                run = _Run(
                    path.parent, load_record(path, JobSpec, runs.FORMAT), JobProgress("waiting")
                )
                run.read_progress()
            except InputError as error:
                log.warning("%s; that run is left as it is", error)
                continue
            if not run.progress.is_final:
                run.progress = JobProgress("waiting", run.progress.steps_done)
            self._runs[path.parent.name] = run

    def statuses(self) -> tuple[JobStatus, ...]:
        return tuple(run.status() for run in self._runs.values())

    def answer(self, request: JobRequest, has_workers: bool) -> JobReply:
        """Raises `JoulepaceError` or `OSError` with the reason for a refusal."""
        if self._needs_proof and not hmac.compare_digest(request.proof, UserKey().sign(request.id)):
            raise JoulepaceError(
                f"you do not have its {key_path()}; submit as the controller's user, "
                "or set up keys with `joulepace keys`"
            )
        if isinstance(request, Submit):
            return JobReply(self._accept(request, has_workers).status())
        run = self._runs.get(request.id)
        if run is None:
            raise JoulepaceError(f"it holds no run {request.id}; `joulepace status` lists them")
        if isinstance(request, Collect):
            return _news(run, request.offset)
        _end([run], patience_s=0.0)
        shutil.rmtree(run.folder)
        del self._runs[request.id]
        return JobReply(run.status())

    def tend(self) -> None:
        """Follow the runs that have a process, and start those whose turn has come."""
        for run in self._runs.values():
            if run.process:
                _follow(run, run.process.poll())
        free = MAX_RUNNING - sum(run.process is not None for run in self._runs.values())
        waiting = [run for run in self._runs.values() if not (run.process or run.progress.is_final)]
        for run in waiting[:free]:
            self._start(run)

    def close(self) -> None:
        _end(list(self._runs.values()), EXIT_S)

    def _accept(self, request: Submit, has_workers: bool) -> _Run:
        known, folder = self._runs.get(request.id), self._folder / request.id
        if known and known.order == request.order:
            return known
        if not has_workers:
            raise JoulepaceError("no agent offers workers; start the agents with --workers")
        if len(self._runs) >= MAX_KEPT:
            raise JoulepaceError(f"it holds {MAX_KEPT} runs; drop some with `qtm --discard RUN`")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir()
        save_record(folder / runs.ORDER_FILE, request.order, runs.FORMAT)
        self._runs[request.id] = _Run(folder, request.order, JobProgress("waiting"))
        log.info("run %s was submitted", request.id)
        self.tend()
        return self._runs[request.id]

    def _start(self, run: _Run) -> None:
        command = [sys.executable, "-P", "-m", "joulepace.cli.qtm.job", str(run.folder)]
        try:
            # It stops when its standard input closes, as that does even if we are killed.
            run.process = subprocess.Popen(
                [*command, *self._arguments], stdin=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            run.progress = JobProgress("waiting", run.progress.steps_done, as_text(error))


def _follow(run: _Run, status: int | None) -> None:
    with contextlib.suppress(InputError):
        run.read_progress()
    if status is None:
        return
    _end([run], patience_s=0.0)
    if not run.progress.is_final:
        problem = (
            f"its process ended {describe_exit(status)}; it resumes if the controller restarts"
        )
        run.progress = JobProgress("failed", run.progress.steps_done, problem)
    log.info("run %s: %s", run.folder.name, run.progress.problem or "done")


def _news(run: _Run, offset: int | None) -> JobReply:
    summary = run.folder / runs.SUMMARY_FILE
    if not (run.progress.is_final and summary.exists()):
        return JobReply(run.status())
    if offset is None:
        # The client judges it, and can still fetch the result if this is damaged.
        return JobReply(run.status(), summary.read_text(errors="replace"))
    with (run.folder / runs.RESULT_FILE).open("rb") as file:
        file.seek(offset)
        return JobReply(run.status(), piece=file.read(runs.PIECE_BYTES))


def _end(ending: Sequence[_Run], patience_s: float) -> None:
    processes = [run.process for run in ending if run.process]
    for run in ending:
        run.process = None
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience_s)
        process.kill()
        process.wait()
