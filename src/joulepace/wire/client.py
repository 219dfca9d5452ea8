"""Questions to a running controller."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import IO

from joulepace.wire.agent_messages import Refused
from joulepace.wire.job_messages import (
    FINAL_STATES,
    Collect,
    Discard,
    JobReply,
    JobRequest,
    JobSpec,
    JobStatus,
    Submit,
)
from joulepace.wire.keys import Identity
from joulepace.wire.sockets import Connection
from joulepace.wire.status import Status, StatusQuery
from joulepace.wire.user_key import UserKey

ANSWER_S = 15.0
FOLLOW_S = 0.25


def ask_status(endpoint: str, identity: Identity | None = None, timeout_s: float = 3.0) -> Status:
    with contextlib.closing(Connection(endpoint, (Status, Refused), identity)) as link:
        answer = link.ask(StatusQuery(), timeout_s)
    assert isinstance(answer, Status)
    return answer


class JobClient:
    """One run at a controller. Without an id, it is a new one."""

    def __init__(self, endpoint: str, identity: Identity | None, id: str | None = None) -> None:
        self._id = id or os.urandom(4).hex()
        self._proof = b"" if identity else UserKey().sign(self._id)
        self._link = Connection(endpoint, (JobReply, Refused), identity)

    def submit(self, order: JobSpec) -> JobStatus:
        return self._ask(Submit(self._id, self._proof, order)).run

    def wait(self, on_status: Callable[[JobStatus], object]) -> JobReply:
        while (news := self._ask(Collect(self._id, self._proof))).run.state not in FINAL_STATES:
            on_status(news.run)
            time.sleep(FOLLOW_S)
        return news

    def download(self, file: IO[bytes]) -> None:
        offset = 0
        while piece := self._ask(Collect(self._id, self._proof, offset)).piece:
            offset += file.write(piece)

    def discard(self) -> JobStatus:
        return self._ask(Discard(self._id, self._proof)).run

    def close(self) -> None:
        self._link.close()

    def _ask(self, request: JobRequest) -> JobReply:
        answer = self._link.ask(request, ANSWER_S)
        assert isinstance(answer, JobReply)
        return answer
