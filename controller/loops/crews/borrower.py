"""A program's two links to the controller: one keeps its loan alive, one keeps its lessons."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence

from joulepace.controller.loops.energy.steward import Steward
from joulepace.wire.codec import Message, MessageError
from joulepace.wire.errors import JoulepaceError
from joulepace.wire.keys import Identity
from joulepace.wire.lending import (
    MAX_TOKENS,
    Borrow,
    Lent,
    LentNodes,
    Lesson,
    Lessons,
    Offer,
    Readings,
)
from joulepace.wire.messages import HEARTBEAT_S, SILENCE_S, Refused
from joulepace.wire.process import Bell
from joulepace.wire.sockets import Connection

log = logging.getLogger(__name__)

ANSWER_S = 5.0
MAX_NEWS = 10_000


class Borrower:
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
        self._steward: Steward | None = None
        self._news: deque[Message] = deque(maxlen=MAX_NEWS)
        self._bell = Bell()
        self._thread = threading.Thread(target=self._keep_alive, name="joulepace", daemon=True)
        self._thread.start()

    def attend(self, steward: Steward) -> None:
        """Keep the steward informed, and pass its wishes on."""
        steward.on_new_freqs = self._bell.ring
        self._steward = steward
        self._bell.ring()

    def offer(self, offer: Offer) -> None:
        """In place of any earlier one."""
        self._dismissed.clear()
        self._wish = Borrow(offer, self._wish.most)
        self._bell.ring()

    def dismiss(self, token: str) -> None:
        self._dismissed.append(token)
        self._wish = dataclasses.replace(self._wish, dismissed=tuple(self._dismissed))
        self._bell.ring()

    def close(self) -> None:
        self._bell.stopping = True
        self._bell.ring()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _keep_alive(self) -> None:
        link, bell, sent = self._link, self._bell, None
        heard_s = due_s = time.monotonic()
        while not bell.stopping:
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
                envelope = link.receive(due_s - now_s, [bell.fileno()])
                if envelope and isinstance(envelope.message, Lent):
                    self.lent, heard_s = envelope.message, time.monotonic()
                elif envelope:
                    self._news.append(envelope.message)
            bell.silence()
        link.send(Borrow(None))
        link.close()
        bell.close()


class ControllerNotebook:
    def __init__(self, endpoint: str, identity: Identity | None) -> None:
        self._link = Connection(endpoint, (Lessons, Refused), identity)

    def read(self, loop: str) -> Sequence[Lesson]:
        try:
            return self._exchange(Lessons(loop))
        except JoulepaceError as error:
            log.warning("the loop %s starts without what it has learned before: %s", loop, error)
            return ()

    def write(self, learned: Mapping[str, Sequence[Lesson]], is_last: bool) -> None:
        for loop, lessons in learned.items():
            if is_last:
                self._exchange(Lessons(loop, tuple(lessons)))
            else:
                # A controller that is away must not hold up a time step.
                self._link.send(Lessons(loop, tuple(lessons), is_quiet=True))

    def close(self) -> None:
        self._link.close()

    def _exchange(self, message: Lessons) -> Sequence[Lesson]:
        try:
            answer = self._link.ask(message, ANSWER_S)
        except BaseException:
            # Or its late answer would be taken for the next one's.
            self._link.rebuild()
            raise
        assert isinstance(answer, Lessons)
        return answer.lessons
