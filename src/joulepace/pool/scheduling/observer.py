"""The one interface through which statistics, saved learning and energy follow a loop."""

import abc

from joulepace.pool.scheduling.call_record import CallRecord


class LoopObserver(abc.ABC):
    """Is told when each call of a loop begins and ends.

    The methods run in the calling thread, under the pool's lock, and their time adds to the call's.
    """

    def on_call_began(self, now_s: float) -> None:  # noqa: B027
        """Note that a call begins. `on_call_ended` or `on_call_failed` will follow."""

    @abc.abstractmethod
    def on_call_ended(self, call: CallRecord) -> None:
        """Note that a call has returned its rows."""

    def on_call_failed(self) -> None:  # noqa: B027
        """Note that a call has ended with an exception."""
