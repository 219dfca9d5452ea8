"""Asks a running controller for its status or to forget a node, and submits and collects jobs."""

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
from joulepace.wire.status import Forget, Status, StatusQuery
from joulepace.wire.user_key import UserKey

ANSWER_TIMEOUT_S = 15.0
# How often a client asks whether its job has ended.
POLL_S = 0.25


def ask_status(endpoint: str, identity: Identity | None = None, timeout_s: float = 3.0) -> Status:
    """Return a controller's status. Raises `JoulepaceError` if it refuses or does not answer."""
    with contextlib.closing(Connection(endpoint, (Status, Refused), identity)) as link:
        answer = link.ask(StatusQuery(), timeout_s)
    assert isinstance(answer, Status)
    return answer


def forget_node(endpoint: str, identity: Identity | None, node: str) -> None:
    """Have a controller drop a node. Raises `JoulepaceError` if it refuses or does not answer."""
    with contextlib.closing(Connection(endpoint, (Status, Refused), identity)) as link:
        link.ask(Forget(node), ANSWER_TIMEOUT_S)


class JobClient:
    """A client's handle on one job at a controller. Without an id, it stands for a new job.

    Its methods raise `JoulepaceError` if the controller refuses or does not answer.
    """

    def __init__(self, endpoint: str, identity: Identity | None, id: str | None = None) -> None:
        self._id = id or os.urandom(4).hex()
        self._proof = b"" if identity else UserKey().sign(self._id)
        self._link = Connection(endpoint, (JobReply, Refused), identity)

    def submit(self, spec: JobSpec) -> JobStatus:
        """Hand the job to the controller."""
        return self._ask(Submit(self._id, self._proof, spec)).run

    def wait(self, on_status: Callable[[JobStatus], object]) -> JobReply:
        """Wait for the job to end, and pass its status to `on_status` until then."""
        while True:
            reply = self._ask(Collect(self._id, self._proof))
            if reply.run.state in FINAL_STATES:
                return reply
            on_status(reply.run)
            time.sleep(POLL_S)

    def download(self, file: IO[bytes]) -> None:
        """Write the result of a job that has ended to `file`."""
        offset = 0
        while piece := self._ask(Collect(self._id, self._proof, offset)).piece:
            offset += file.write(piece)

    def discard(self) -> JobStatus:
        """Stop the job, and have the controller delete its files."""
        return self._ask(Discard(self._id, self._proof)).run

    def close(self) -> None:
        self._link.close()

    def _ask(self, request: JobRequest) -> JobReply:
        answer = self._link.ask(request, ANSWER_TIMEOUT_S)
        assert isinstance(answer, JobReply)
        return answer
