"""Carries the messages of a node's workers in batches, and each payload to the node only once.

A relay knows each worker by a number, its lane. It keeps a payload from the pool under a key, for
as long as the pool has that payload.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator

import msgpack

from joulepace.wire.codec import MessageError
from joulepace.worker.protocol._packets import NO_PAYLOAD, Batch, LoopMessage, Payload
from joulepace.worker.protocol.frames import Frames

# This lane is the relay itself, or a worker that needs none. A lane below it is a whole node's
# part in one call.
RELAY_LANE = 0
# This stands for all keys among those that are dropped.
ALL_KEYS = -1

_keys = itertools.count(1)


def pack_lanes(lanes: Iterable[int]) -> bytes:
    packed: bytes = msgpack.packb(list(lanes))
    return packed


def unpack_lanes(packed: bytes) -> list[int]:
    return list(msgpack.unpackb(packed))


class Outbox:
    """Gathers messages until they are sent as one batch."""

    def __init__(self, peer_keeps_payloads: bool) -> None:
        self.entries: list[tuple[int, LoopMessage, int, int]] = []
        self._peer_keeps_payloads = peer_keeps_payloads
        self._frames: list[object] = []
        self._keys: dict[weakref.ref[Payload], int] = {}
        self._dead: deque[weakref.ref[Payload]] = deque()
        # The peer may have payloads from an earlier connection.
        self._dropped = [ALL_KEYS] if peer_keeps_payloads else []

    def add(self, lane: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        key, frames = 0, payload.frames
        if frames and self._peer_keeps_payloads:
            if key := self._keys.get(weakref.ref(payload), 0):
                frames = []
            else:
                # The callback is no Python code, in which a Ctrl-C would be lost.
                key = self._keys[weakref.ref(payload, self._dead.append)] = next(_keys)
        self.entries.append((lane, message, key, len(frames)))
        self._frames += frames

    def take(self) -> tuple[Batch, Payload]:
        """Return all that has been added."""
        while self._dead:
            self._dropped.append(self._keys.pop(self._dead.pop()))
        taken = Batch(self.entries, self._dropped), Payload(self._frames)
        self.entries, self._dropped, self._frames = [], [], []
        return taken


def open_batch(batch: Batch, frames: Frames) -> Iterator[tuple[int, LoopMessage, int, Frames]]:
    """Yield each message with its lane, the key of its payload, and the frames that came for it."""
    if sum(count for _, _, _, count in batch.entries) != len(frames):
        raise MessageError("a batch has other frames than it says")
    end = 0
    for lane, message, key, count in batch.entries:
        end += count
        yield lane, message, key, frames[end - count : end]


class Inbox:
    """Opens a pool's batches in a relay, and keeps their payloads."""

    def __init__(self) -> None:
        self._kept: dict[int, Payload] = {}

    def open(self, batch: Batch, frames: Frames) -> Iterator[tuple[int, LoopMessage, Payload]]:
        """Yield each message with its lane and its payload."""
        if ALL_KEYS in batch.dropped_keys:
            self._kept.clear()
        for lane, message, key, own_frames in open_batch(batch, frames):
            if own_frames:
                self._kept[key] = Payload(own_frames)
            yield lane, message, self._kept[key] if key else NO_PAYLOAD
        for key in batch.dropped_keys:
            self._kept.pop(key, None)
