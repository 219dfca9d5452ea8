"""Runs that a controller holds for its clients: the messages, and the files of each run."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from joulepace.common.schema import Positive, Rule, Text, whole
from joulepace.wire.codec import Message
from joulepace.wire.pool_messages import WorkerCount

FORMAT = 1
# In a run's folder. The controller writes the first, and the run's process the others.
ORDER_FILE, PROGRESS_FILE, SUMMARY_FILE, RESULT_FILE = (
    "order.json",
    "progress.json",
    "summary.json",
    "result.npz",
)
MAX_CASE_BYTES = 1 << 17
PIECE_BYTES = 1 << 19

JobId = Annotated[
    str, Rule("a run's 8 digits and letters, from `status`", re.compile(r"[0-9a-f]{8}").fullmatch)
]
# A run waits for its turn, or for workers.
JobState = Literal["waiting", "running", "done", "failed"]
FINAL_STATES = ("done", "failed")
_Count = Annotated[int, whole(0, 1 << 62)]


@dataclass(frozen=True)
class JobSpec:
    # The text of a case file. None: the built-in case.
    case: Annotated[str, Rule("up to 128 kB", lambda text: len(text) <= MAX_CASE_BYTES)] | None
    particles: _Count
    steps: _Count
    schedule: Text = "auto"
    workers: WorkerCount | None = None
    trajectory_every: _Count | None = None
    objective: Text | None = None
    deadline_s: Positive | None = None


@dataclass(frozen=True)
class JobProgress:
    state: JobState
    steps_done: _Count = 0
    problem: Text | None = None

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True)
class JobStatus:
    id: JobId
    state: JobState
    particles: int
    steps: int
    steps_done: int
    problem: Text | None


@dataclass(frozen=True)
class JobRequest(Message):
    """Each is answered with `JobReply`."""

    # The client draws it, so that a request which is sent again starts no second run.
    id: JobId
    # Where the control channel has no keys: the id, signed with the user's private key.
    proof: bytes


@dataclass(frozen=True)
class Submit(JobRequest):
    kind = "submit"
    order: JobSpec


@dataclass(frozen=True)
class Collect(JobRequest):
    kind = "collect"
    # Into the result file. None asks for none of it.
    offset: _Count | None = None


@dataclass(frozen=True)
class Discard(JobRequest):
    """Stop the run, and delete its files."""

    kind = "discard"


@dataclass(frozen=True)
class JobReply(Message):
    kind = "run-news"
    run: JobStatus
    # What `qtm --json` prints. None until there is a result.
    summary: str | None = None
    # Empty at the end of the file.
    piece: bytes = b""
