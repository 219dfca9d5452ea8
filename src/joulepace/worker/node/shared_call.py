"""A node's part in one call that is scheduled in two levels."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator

from joulepace.common.errors import InputError
from joulepace.worker.bodies._results import join_rows
from joulepace.worker.node.batches import Outbox, unpack_lanes
from joulepace.worker.node.node_queue import NodeChunk, NodeQueue
from joulepace.worker.payloads import _fast
from joulepace.worker.protocol._packets import (
    NO_PAYLOAD,
    ChunkRequest,
    ChunkResult,
    ChunkTask,
    LoopMessage,
    Payload,
)
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.protocol.messages import Failure, ShareOut

# These are the frames of a range's rows, and whether they are in the fast encoding.
_Rows = tuple[bool, Frames]


class SharedCall:
    """Answers the pool as one worker would, and has the node's workers compute the chunks."""

    def __init__(
        self,
        lane: int,
        order: ShareOut,
        send: Callable[[int, LoopMessage, Payload], None],
        outbox: Outbox,
    ) -> None:
        """`send` reaches a worker by its lane, and the outbox goes to the pool."""
        self.lane = lane
        self.queue = NodeQueue[_Rows](
            unpack_lanes(order.lanes), order.iteration_s, order.min_size, order.max_size
        )
        self._send = send
        self._outbox = outbox
        self._packer = _fast.FastPacker()
        self._task: ChunkTask | None = None
        self._arguments = NO_PAYLOAD
        self._lanes_with_arguments: set[int] = set()

    def on_task(self, task: ChunkTask, payload: Payload) -> None:
        """Take a chunk. The first of the call has the arguments."""
        if self._task is None:
            self._task, self._arguments = task, payload
        self.queue.add(task.bounds[0], task.bounds[-1])

    def on_answer(self, lane: int, answer: LoopMessage, frames: Frames) -> None:
        """Take a worker's result or failure."""
        if isinstance(answer, ChunkResult):
            self.queue.on_result(lane, sum(answer.times_s), (answer.is_fast, frames))
        else:
            # The pool then runs the call in one level, which names the range and the worker.
            self.queue.on_failure(lane)
            self._outbox.add(self.lane, Failure())

    def proceed(self) -> None:
        """Keep the workers busy, and answer the pool."""
        for lane, start, stop in self.queue.assign():
            assert self._task
            task = ChunkTask((start, stop), False, self._task.program_key, self._task.is_fast)
            self._send(
                lane, task, NO_PAYLOAD if lane in self._lanes_with_arguments else self._arguments
            )
            self._lanes_with_arguments.add(lane)
        for chunk in self.queue.take_finished():
            self._send_rows(chunk)
        if self.queue.should_ask():
            self._outbox.add(self.lane, ChunkRequest())

    def _send_rows(self, chunk: NodeChunk[_Rows]) -> None:
        """Send a chunk's rows in order. Only the last message has a time."""
        *others, (is_fast, frames) = self._joined(
            [rows for _, rows in sorted(chunk.rows_by_start.items())]
        )
        for other_is_fast, other_frames in others:
            self._outbox.add(self.lane, ChunkResult([], other_is_fast), Payload(other_frames))
        result = ChunkResult([chunk.computing_s / self.queue.width], is_fast)
        self._outbox.add(self.lane, result, Payload(frames))

    def _joined(self, all_rows: list[_Rows]) -> Iterator[_Rows]:
        """Join plain arrays, to spare the pool that. Anything else may need the user's code."""
        for is_fast, group in itertools.groupby(all_rows, operator.itemgetter(0)):
            run, frames = list(group), None
            if is_fast and len(run) > 1:
                with contextlib.suppress(InputError):
                    frames = self._packer.pack(
                        [join_rows([_fast.unpack(each)[0] for _, each in run])]
                    )
            yield from run if frames is None else [(True, frames)]
