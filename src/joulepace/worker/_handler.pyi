from collections.abc import Callable
from typing import Any

from joulepace.worker.protocol._packets import LoopMessage, Payload
from joulepace.worker.protocol.frames import Frames

class ChunkHandler:
    """The worker's side of the chunk protocol: it computes chunks, and keeps what they need.

    Every transport feeds it the same messages, so a body meets the same state under all of them.
    """

    # Whether the pool has told the worker to exit.
    is_closed: bool

    def __init__(
        self,
        send: Callable[[LoopMessage, Payload], object],
        is_local: bool,
        run_body: Callable[..., Any] | None = None,
    ) -> None:
        """Answer through `send`. A worker that `is_local` may answer with pickles.

        If `run_body` is given, `run_body(body, start, stop, *args)` replaces each call of a body.
        """

    def on_message(self, message: LoopMessage, frames: Frames) -> None:
        """Act on one message. An exception from a body is sent back, and not raised."""
