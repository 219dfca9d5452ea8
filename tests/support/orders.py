"""Stands in for a controller, so that one real agent can be given any orders."""

import contextlib
import threading

from joulepace.wire.agent_messages import Goodbye, Hello, Report
from joulepace.wire.sockets import Listener


class StandInController:
    """Answers each message with what `answer` returns, on a thread of its own."""

    def __init__(self, address, accepted, authenticator=None):
        self._listener = Listener(address, accepted, authenticator, 1 << 20)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def answer(self, envelope):
        raise NotImplementedError

    def close(self):
        """Fall silent, without releasing any agent."""
        self._stop.set()
        self._thread.join()

    def _serve(self):
        with contextlib.closing(self._listener):
            while not self._stop.is_set():
                for envelope in self._listener.receive(0.05):
                    self._listener.send(envelope.route, self.answer(envelope))


class OrderGiver(StandInController):
    """Answers each message of an agent with `orders`, and keeps its `hello` and its `reports`."""

    def __init__(self, address, orders, authenticator=None):
        self.orders = orders
        self.hello = None
        self.reports = []
        super().__init__(address, (Hello, Report, Goodbye), authenticator)

    def answer(self, envelope):
        if isinstance(envelope.message, Hello):
            self.hello = envelope.message
        elif isinstance(envelope.message, Report):
            self.reports.append(envelope.message)
        return self.orders
