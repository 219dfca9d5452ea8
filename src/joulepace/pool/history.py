"""Records a loop's history for reports, in bounded memory however long the loop runs."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.common.schema import FieldError
from joulepace.pool.scheduling._observer import CallCounter, CallRecord

# The version of the file that `Pool.save_stats` writes.
FORMAT = 1
# A mark holds the totals after some call. When there are this many marks, every other one is
# dropped, and they are made half as often.
MAX_MARKS = 128
# The marks of the first calls always stay, since a selector does most of its learning there.
OPENING_CALLS = 64
# In the timeline of one call, more chunks than this are joined, and further workers left out.
MAX_BARS = 400
MAX_LANES = 64
# The timelines of this many techniques are kept, and those of the most used are reported.
KEPT_TIMELINES = 24
REPORTED_TIMELINES = 3

# A finished chunk is its worker's rank, when its result came, its seconds in the body and its size.
Span = tuple[int, float, float, int]


@dataclass(frozen=True)
class WorkerTimeline:
    """When one worker computed its chunks during one call."""

    name: str
    start_s: tuple[float, ...]
    end_s: tuple[float, ...]
    iterations: int
    computing_s: float

    def __post_init__(self) -> None:
        if len(self.end_s) != len(self.start_s):
            raise FieldError("it must be as long as start_s", "end_s")


@dataclass(frozen=True)
class Timeline:
    """One call of a loop, with a lane for each worker."""

    technique: str
    # Its number among all the calls of the loop, from 1.
    call: int
    seconds: float
    chunks: int
    # How many consecutive chunks each bar stands for, at most.
    joined: int
    workers: int
    lanes: tuple[WorkerTimeline, ...]


@dataclass(frozen=True)
class LoopHistory:
    """How a loop's time and its choice of techniques developed over its calls."""

    # These are totals over all calls. The cost of a call is its workers times its seconds.
    iterations: int
    cost_s: float
    # These have the totals so far at each mark. Those of the techniques count calls.
    calls: tuple[int, ...]
    seconds: tuple[float, ...]
    techniques: dict[str, tuple[int, ...]]
    timelines: tuple[Timeline, ...]

    def __post_init__(self) -> None:
        columns = (self.seconds, *self.techniques.values())
        if any(len(column) != len(self.calls) for column in columns):
            raise FieldError("seconds and each of techniques must be as long as it", "calls")
        if any(later <= earlier for earlier, later in itertools.pairwise((0, *self.calls))):
            raise FieldError("it must rise from 1", "calls")


class _Mark(NamedTuple):
    calls: int
    seconds: float
    calls_by_technique: dict[str, int]


class HistoryRecorder:
    """Keeps a thinning sample of the course of one loop's calls, which its `counter` observes."""

    def __init__(self) -> None:
        self.counter = CallCounter(self._on_sample)
        self._mark_stride = 1
        self._next_mark_call = 1
        self._marks: list[_Mark] = []
        self._opening_marks: list[_Mark] = []
        self._timelines: dict[str, Timeline] = {}

    def history(self) -> LoopHistory:
        """Return all that has been kept, up to the latest call."""
        latest = self._mark()
        uses = latest.calls_by_technique
        kept = [*self._opening_marks, *self._marks, latest]
        marks = {mark.calls: mark for mark in kept if mark.calls}.values()
        most_used = sorted(self._timelines, key=uses.__getitem__, reverse=True)
        return LoopHistory(
            iterations=self.counter.iterations,
            cost_s=self.counter.cost_s,
            calls=tuple(mark.calls for mark in marks),
            seconds=tuple(round(mark.seconds, 9) for mark in marks),
            techniques={
                name: tuple(mark.calls_by_technique.get(name, 0) for mark in marks) for name in uses
            },
            timelines=tuple(self._timelines[name] for name in most_used[:REPORTED_TIMELINES]),
        )

    def _on_sample(self, call: CallRecord) -> int:
        if self.counter.calls == self._next_mark_call:
            self._add_mark()
        if call.finished_chunks is not None and self.counter.last_technique_calls.bit_count() == 1:
            self._add_timeline(call, call.finished_chunks.spans())
        return self._next_mark_call

    def _mark(self) -> _Mark:
        return _Mark(self.counter.calls, self.counter.seconds, self.counter.calls_by_technique())

    def _add_mark(self) -> None:
        self._marks.append(self._mark())
        if len(self._marks) == MAX_MARKS:
            if not self._opening_marks:
                self._opening_marks = self._marks[:OPENING_CALLS]
            self._marks = self._marks[1::2]
            self._mark_stride *= 2
        self._next_mark_call += self._mark_stride

    def _add_timeline(self, call: CallRecord, spans: Sequence[Span]) -> None:
        technique, labels = call.technique, call.labels
        by_rank: list[list[Span]] = [[] for _ in labels[:MAX_LANES]]
        for span in spans:
            rank = span[0]
            if rank < MAX_LANES:
                by_rank[rank].append(span)
        joined = max(1, math.ceil(sum(map(len, by_rank)) / MAX_BARS))
        lanes = tuple(_lane(labels[rank], own, joined) for rank, own in enumerate(by_rank))
        if technique not in self._timelines and len(self._timelines) >= KEPT_TIMELINES:
            uses = self.counter.calls_by_technique()
            del self._timelines[min(self._timelines, key=uses.__getitem__)]
        self._timelines[technique] = Timeline(
            technique, self.counter.calls, call.seconds, len(spans), joined, len(labels), lanes
        )


def _lane(label: Hashable, spans: list[Span], joined: int) -> WorkerTimeline:
    starts_s: list[float] = []
    ends_s: list[float] = []
    next_start_s = math.inf
    # Results may be read together, but a chunk had ended when its worker began the next.
    for _, received_s, computing_s, _ in reversed(spans):
        ends_s.append(min(received_s, next_start_s))
        next_start_s = max(0.0, ends_s[-1] - computing_s)
        starts_s.append(next_start_s)
    starts_s.reverse()
    ends_s.reverse()
    firsts = range(0, len(spans), joined)
    return WorkerTimeline(
        name=_worker_name(label),
        start_s=tuple(round(starts_s[first], 7) for first in firsts),
        end_s=tuple(round(ends_s[min(first + joined, len(spans)) - 1], 7) for first in firsts),
        iterations=sum(size for _, _, _, size in spans),
        computing_s=sum(computing_s for _, _, computing_s, _ in spans),
    )


def _worker_name(label: Hashable) -> str:
    # On a cluster, a label is a node and a slot.
    if isinstance(label, tuple):
        return "/".join(map(str, label))
    return f"worker {label}" if isinstance(label, int) else str(label)
