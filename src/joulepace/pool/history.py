"""Records a loop's history for reports, in bounded memory however long the loop runs."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.common.schema import FieldError
from joulepace.pool.scheduling.call_record import Span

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
    """Counts the calls of one loop, and keeps a thinning sample of their course."""

    def __init__(self) -> None:
        self.calls = 0
        self.seconds = 0.0
        self.last_technique: str | None = None
        self._iterations = 0
        self._cost_s = 0.0
        # The technique in use is counted apart, so that most calls touch no dictionary.
        self._uses = 0
        self._other_uses: dict[str, int] = {}
        self._mark_stride = 1
        self._next_mark_call = 1
        self._marks: list[_Mark] = []
        self._opening_marks: list[_Mark] = []
        self._timelines: dict[str, Timeline] = {}

    def add(self, technique: str, n: int, workers: int, seconds: float) -> bool:
        """Count a call, and return whether `add_chunks` should follow.

        That is so for the 1st, 2nd, 4th, 8th, ... call with each technique.
        """
        if technique is not self.last_technique:
            self._other_uses = self.calls_by_technique()
            self.last_technique = technique
            self._uses = self._other_uses.get(technique, 0)
        self._uses += 1
        self.calls += 1
        self._iterations += n
        self.seconds += seconds
        self._cost_s += workers * seconds
        if self.calls == self._next_mark_call:
            self._add_mark()
        return self._uses.bit_count() == 1

    def add_chunks(self, labels: Sequence[Hashable], spans: Sequence[Span], seconds: float) -> None:
        """Keep the timeline of the call that was just counted. `labels` names each rank."""
        technique = self.last_technique
        assert technique is not None
        by_rank: list[list[Span]] = [[] for _ in labels[:MAX_LANES]]
        for span in spans:
            rank = span[0]
            if rank < MAX_LANES:
                by_rank[rank].append(span)
        joined = max(1, math.ceil(sum(map(len, by_rank)) / MAX_BARS))
        lanes = tuple(_lane(labels[rank], own, joined) for rank, own in enumerate(by_rank))
        if technique not in self._timelines and len(self._timelines) >= KEPT_TIMELINES:
            del self._timelines[min(self._timelines, key=self._other_uses.__getitem__)]
        self._timelines[technique] = Timeline(
            technique, self.calls, seconds, len(spans), joined, len(labels), lanes
        )

    def calls_by_technique(self) -> dict[str, int]:
        """Return how many calls have used each technique."""
        if self.last_technique is None:
            return {}
        return {**self._other_uses, self.last_technique: self._uses}

    def history(self) -> LoopHistory:
        """Return all that has been kept, up to the latest call."""
        uses = self.calls_by_technique()
        latest = _Mark(self.calls, self.seconds, uses)
        kept = [*self._opening_marks, *self._marks, latest]
        marks = {mark.calls: mark for mark in kept if mark.calls}.values()
        most_used = sorted(self._timelines, key=uses.__getitem__, reverse=True)
        return LoopHistory(
            iterations=self._iterations,
            cost_s=self._cost_s,
            calls=tuple(mark.calls for mark in marks),
            seconds=tuple(round(mark.seconds, 9) for mark in marks),
            techniques={
                name: tuple(mark.calls_by_technique.get(name, 0) for mark in marks) for name in uses
            },
            timelines=tuple(self._timelines[name] for name in most_used[:REPORTED_TIMELINES]),
        )

    def _add_mark(self) -> None:
        self._marks.append(_Mark(self.calls, self.seconds, self.calls_by_technique()))
        if len(self._marks) == MAX_MARKS:
            if not self._opening_marks:
                self._opening_marks = self._marks[:OPENING_CALLS]
            self._marks = self._marks[1::2]
            self._mark_stride *= 2
        self._next_mark_call += self._mark_stride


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
