"""A program's two links to the controller: one renews its loan, and one stores its profiles."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Mapping, Sequence

from joulepace.common.errors import JoulepaceError
from joulepace.common.process import Waker
from joulepace.learning.profiles import LoopProfile, ProfileStore
from joulepace.pool.energy.node_link import NodeLink, NodeListener
from joulepace.wire.agent_messages import Refused
from joulepace.wire.codec import MessageError
from joulepace.wire.keys import Identity
from joulepace.wire.pool_messages import (
    CHUNK_PROTOCOL,
    MAX_TOKENS,
    Borrow,
    Lent,
    LentNodes,
    Offer,
    Profiles,
    Readings,
)
from joulepace.wire.sockets import Connection

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 5.0

# Without an offer, this asks what there is to borrow, and gives back what has been borrowed.
_BORROW_NOTHING = Borrow(None, chunk_protocol=CHUNK_PROTOCOL)


class ControllerClient(NodeLink):
    """Keeps a loan of workers alive, and relays readings and frequencies for their nodes.

    A thread of its own does that, since the program may compute for hours between calls. Only that
    thread uses the connection after `start`. The program's thread replaces the request as a whole.
    """

    def __init__(self, endpoint: str, identity: Identity | None, max_workers: int | None) -> None:
        """Reach the controller, or raise `JoulepaceError`."""
        self._connection = Connection(endpoint, (Lent, LentNodes, Readings, Refused), identity)
        try:
            answer = self._connection.ask(_BORROW_NOTHING, ANSWER_TIMEOUT_S)
        except BaseException:
            self._connection.close()
            raise
        assert isinstance(answer, Lent)
        # The controller's latest answer.
        self.lent = answer
        self._request = dataclasses.replace(_BORROW_NOTHING, most=max_workers)
        self._waker = Waker()
        self._thread: threading.Thread | None = None

    def start(self, listener: NodeListener) -> None:
        self._thread = threading.Thread(
            target=self._renew_loan, args=(listener,), name="joulepace", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._waker.wake()

    def offer(self, offer: Offer) -> None:
        """Ask for workers to connect as `offer` says, in place of any earlier offer."""
        self._request = dataclasses.replace(self._request, offer=offer, dismissed=())
        self.wake()

    def replace_worker(self, token: str) -> None:
        """Have the agent kill the worker with this token, and start another."""
        dismissed = (*self._request.dismissed, token)[-MAX_TOKENS:]
        self._request = dataclasses.replace(self._request, dismissed=dismissed)
        self.wake()

    def close(self) -> None:
        """Give the workers back."""
        self._waker.stop()
        if self._thread is None:
            self._disconnect()
        # The garbage collector may close a pool in any thread.
        elif self._thread is not threading.current_thread():
            self._thread.join()

    def _renew_loan(self, listener: NodeListener) -> None:
        sent = None
        answered_s = send_due_s = time.monotonic()
        while not self._waker.stopping:
            now_s = time.monotonic()
            timeouts = self.lent.timeouts
            if now_s - answered_s > timeouts.silence_s:
                self._connection.rebuild()
                answered_s = send_due_s = now_s
            request = dataclasses.replace(self._request, freqs_khz=listener.freqs_khz())
            if now_s >= send_due_s or request != sent:
                self._connection.send(request)
                sent = request
                send_due_s = now_s + timeouts.heartbeat_s
            with contextlib.suppress(MessageError):
                envelope = self._connection.receive(send_due_s - now_s, [self._waker.fileno()])
                if envelope and isinstance(envelope.message, Lent):
                    self.lent = envelope.message
                    answered_s = time.monotonic()
                elif envelope:
                    listener.on_message(envelope.message)
            self._waker.clear()
        self._connection.send(_BORROW_NOTHING)
        self._disconnect()

    def _disconnect(self) -> None:
        self._connection.close()
        self._waker.close()


class ControllerProfileStore(ProfileStore):
    """Keeps profiles in the controller's state file."""

    def __init__(self, endpoint: str, identity: Identity | None) -> None:
        self._connection = Connection(endpoint, (Profiles, Refused), identity)

    def read(self, loop: str) -> Sequence[LoopProfile]:
        try:
            return self._exchange(Profiles(loop))
        except JoulepaceError as error:
            log.warning("the loop %s starts without what it has learned before: %s", loop, error)
            return ()

    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        for loop, profiles in learned.items():
            if is_last:
                self._exchange(Profiles(loop, tuple(profiles)))
            else:
                # A controller that is away must not hold up a time step.
                self._connection.send(Profiles(loop, tuple(profiles), is_quiet=True))

    def close(self) -> None:
        self._connection.close()

    def _exchange(self, message: Profiles) -> Sequence[LoopProfile]:
        try:
            answer = self._connection.ask(message, ANSWER_TIMEOUT_S)
        except BaseException:
            # On the old connection, a late answer would be taken for that to the next question.
            self._connection.rebuild()
            raise
        assert isinstance(answer, Profiles)
        return answer.lessons
