"""A program's two links to the controller: one keeps its loan alive, one keeps its lessons."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from joulepace.common.errors import JoulepaceError
from joulepace.common.process import Waker
from joulepace.learning.profiles import LoopProfile
from joulepace.pool.energy.manager import EnergyManager
from joulepace.wire.agent_messages import HEARTBEAT_S, SILENCE_S, Refused
from joulepace.wire.codec import Message, MessageError
from joulepace.wire.keys import Identity
from joulepace.wire.pool_messages import (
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

ANSWER_S = 5.0
MAX_NEWS = 10_000


class ControllerClient:
    """It has a thread of its own, since the program may do other things for hours."""

    def __init__(self, endpoint: str, identity: Identity | None, most: int | None) -> None:
        self._link = Connection(endpoint, (Lent, LentNodes, Readings, Refused), identity)
        try:
            answer = self._link.ask(Borrow(None), ANSWER_S)
        except BaseException:
            self._link.close()
            raise
        assert isinstance(answer, Lent)
        # The controller's last word.
        self.lent = answer
        self._wish = Borrow(None, most)
        self._dismissed: deque[str] = deque(maxlen=MAX_TOKENS)
        self._steward: EnergyManager | None = None
        self._news: deque[Message] = deque(maxlen=MAX_NEWS)
        self._waker = Waker()
        self._thread = threading.Thread(target=self._keep_alive, name="joulepace", daemon=True)
        self._thread.start()

    def attend(self, steward: EnergyManager) -> None:
        """Keep the steward informed, and pass its wishes on."""
        steward.on_new_freqs = self._waker.wake
        self._steward = steward
        self._waker.wake()

    def offer(self, offer: Offer) -> None:
        """In place of any earlier one."""
        self._dismissed.clear()
        self._wish = Borrow(offer, self._wish.most)
        self._waker.wake()

    def dismiss(self, token: str) -> None:
        self._dismissed.append(token)
        self._wish = dataclasses.replace(self._wish, dismissed=tuple(self._dismissed))
        self._waker.wake()

    def close(self) -> None:
        self._waker.stopping = True
        self._waker.wake()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _keep_alive(self) -> None:
        link, waker, sent = self._link, self._waker, None
        heard_s = due_s = time.monotonic()
        while not waker.stopping:
            now_s = time.monotonic()
            if now_s - heard_s > SILENCE_S:
                link.rebuild()
                heard_s = due_s = now_s
            wish = self._wish
            if steward := self._steward:
                while self._news:
                    steward.hear(self._news.popleft())
                wish = dataclasses.replace(wish, freqs_khz=steward.freqs_khz())
            if now_s >= due_s or wish != sent:
                link.send(sent := wish)
                due_s = now_s + HEARTBEAT_S
            with contextlib.suppress(MessageError):
                envelope = link.receive(due_s - now_s, [waker.fileno()])
                if envelope and isinstance(envelope.message, Lent):
                    self.lent, heard_s = envelope.message, time.monotonic()
                elif envelope:
                    self._news.append(envelope.message)
            waker.clear()
        link.send(Borrow(None))
        link.close()
        waker.close()


class ControllerProfileStore:
    def __init__(self, endpoint: str, identity: Identity | None) -> None:
        self._link = Connection(endpoint, (Profiles, Refused), identity)

    def read(self, loop: str) -> Sequence[LoopProfile]:
        try:
            return self._exchange(Profiles(loop))
        except JoulepaceError as error:
            log.warning("the loop %s starts without what it has learned before: %s", loop, error)
            return ()

    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        for loop, lessons in learned.items():
            if is_last:
                self._exchange(Profiles(loop, tuple(lessons)))
            else:
                # A controller that is away must not hold up a time step.
                self._link.send(Profiles(loop, tuple(lessons), is_quiet=True))

    def close(self) -> None:
        self._link.close()

    def _exchange(self, message: Profiles) -> Sequence[LoopProfile]:
        try:
            answer = self._link.ask(message, ANSWER_S)
        except BaseException:
            # Or its late answer would be taken for the next one's.
            self._link.rebuild()
            raise
        assert isinstance(answer, Profiles)
        return answer.lessons
