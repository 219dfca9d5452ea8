"""Hands out the chunks of one execution of a loop. Events and times go in; it does no I/O."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from joulepace.controller.loops.techniques.base import Technique, Timing, Turn
from joulepace.wire.errors import InputError, WorkerError
from joulepace.wire.schema import Rule, check

# A chunk that has killed this many workers is taken to be the cause.
MAX_LOSSES = 3

_Size = Annotated[int, Rule("a whole number, 1 or more", lambda value: value >= 1)]


@dataclass(frozen=True)
class Chunk:
    # From the first to the last, cut into the pieces that are timed separately.
    bounds: tuple[int, ...]

    @property
    def start(self) -> int:
        return self.bounds[0]

    @property
    def stop(self) -> int:
        return self.bounds[-1]

    def __str__(self) -> str:
        return f"[{self.start}, {self.stop})"


@dataclass(frozen=True)
class Limits:
    min_chunk: int | Literal["expert"] = 1
    max_chunk: int | None = None

    @classmethod
    def checked(cls, min_chunk: int | str | None, max_chunk: int | None) -> "Limits":
        most = None if max_chunk is None else check("max_chunk", _Size, max_chunk)
        if isinstance(min_chunk, str):
            return cls(check("min_chunk", Literal["expert"], min_chunk), most)
        least = 1 if min_chunk is None else check("min_chunk", _Size, min_chunk)
        if most and most < least:
            raise InputError(f"max_chunk ({most}) must not be below min_chunk ({least})")
        return cls(least, most)

    def least(self, n: int, workers: int) -> int:
        """The expert chunk lies a golden section of the way along N/2P, N/4P, ..., 1."""
        if self.min_chunk != "expert":
            return self.min_chunk
        halvings = math.floor(0.618 * math.log2(max(n // workers, 1))) + 1
        return max(1, n // (workers << halvings))


class Dispatcher:
    """Workers are numbered from 0, and each holds at most one chunk."""

    def __init__(
        self, technique: Technique, n: int, workers: int, limits: Limits, now_s: float
    ) -> None:
        self.issued = 0
        self._technique = technique
        self._n = n
        self._workers = workers
        self._least, self._most = limits.least(n, workers), limits.max_chunk or n
        self._started_s = now_s
        self._unissued = n
        tiles = workers if technique.tiled else 1
        edges = [tile * (n // tiles) + min(tile, n % tiles) for tile in range(tiles + 1)]
        self._tiles = [range(*each) for each in itertools.pairwise(edges)]
        self._held: dict[int, tuple[Chunk, float]] = {}
        self._orphans: deque[Chunk] = deque()
        self._losses: Counter[Chunk] = Counter()
        self._finished_s = [0.0] * workers
        technique.start()

    @property
    def done(self) -> bool:
        return not (self._unissued or self._held or self._orphans)

    @property
    def imbalance(self) -> float:
        """1 - mean / latest, over the times at which the workers finished."""
        latest_s = max(self._finished_s)
        return 1 - sum(self._finished_s) / self._workers / latest_s if latest_s else 0.0

    def held_by(self, worker: int) -> Chunk:
        return self._held[worker][0]

    def on_request(self, worker: int, now_s: float) -> Chunk | None:
        """None if nothing is left to hand out, which a lost worker can change."""
        if self._orphans:
            chunk = self._orphans.popleft()
        elif self._unissued:
            chunk = self._cut(worker)
        else:
            return None
        self._held[worker] = (chunk, now_s)
        return chunk

    def on_result(self, worker: int, times_s: Sequence[float], now_s: float) -> Chunk:
        chunk, issued_s = self._held.pop(worker)
        sizes = [stop - start for start, stop in itertools.pairwise(chunk.bounds)]
        overhead_s = max(0.0, now_s - issued_s - sum(times_s))
        self._technique.record(Timing(worker, list(zip(sizes, times_s, strict=True)), overhead_s))
        self._finished_s[worker] = now_s - self._started_s
        return chunk

    def on_lost(self, worker: int, how: str) -> None:
        if worker not in self._held:
            return
        chunk, _ = self._held.pop(worker)
        self._losses[chunk] += 1
        if self._losses[chunk] >= MAX_LOSSES:
            raise WorkerError(
                f"{MAX_LOSSES} workers died on iterations {chunk}, the last {how}; "
                "call the body on that range yourself to see why"
            )
        self._orphans.append(chunk)

    def _cut(self, worker: int) -> Chunk:
        tiles = self._tiles
        at = worker % len(tiles)
        if not tiles[at]:
            at = max(range(len(tiles)), key=lambda other: len(tiles[other]))
        start, size = tiles[at].start, len(tiles[at])
        if self._workers > 1:
            turn = Turn(self._n, self._workers, worker, size, self.issued)
            size = min(size, max(self._technique.size(turn), self._least))
        size = min(size, self._most)
        # The minimum holds for every call of the body, and so for pieces too.
        pieces = max(1, min(self._technique.pieces, size // self._least))
        tiles[at] = tiles[at][size:]
        self._unissued -= size
        self.issued += 1
        return Chunk(tuple(start + size * piece // pieces for piece in range(pieces + 1)))
