"""A loop's history for reports, in bounded memory however long it runs. No I/O."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from joulepace.common.schema import FieldError

# Of the file in which a pool saves its loops' histories.
FORMAT = 1
# When there are this many marks, every other one goes, and they are made half as often.
MAX_MARKS = 128
# Those of the first calls stay, since a selector does most of its learning there.
OPENING_CALLS = 64
# Of one call. More chunks than this are joined, and further workers are left out.
MAX_BARS = 400
MAX_LANES = 64
# Those of so many techniques are kept, and those of the most used are told.
KEPT_TIMELINES = 24
TOLD_TIMELINES = 3

# A chunk: its worker's seat, when its result came, its seconds in the body, and its size.
Span = tuple[int, float, float, int]
# The calls so far, their seconds, and their count by technique.
_Mark = tuple[int, float, dict[str, int]]


@dataclass(frozen=True)
class WorkerTimeline:
    """One worker's chunks in one call."""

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
    technique: str
    # Among all the calls of the loop, from 1.
    call: int
    seconds: float
    chunks: int
    # How many chunks in a row each bar stands for, at most.
    joined: int
    workers: int
    lanes: tuple[WorkerTimeline, ...]


@dataclass(frozen=True)
class LoopHistory:
    # Over all calls. The cost of a call is its workers times its seconds.
    iterations: int
    cost_s: float
    # At each mark, the totals so far. The techniques' are of calls.
    calls: tuple[int, ...]
    seconds: tuple[float, ...]
    techniques: dict[str, tuple[int, ...]]
    timelines: tuple[Timeline, ...]

    def __post_init__(self) -> None:
        if any(len(each) != len(self.calls) for each in (self.seconds, *self.techniques.values())):
            raise FieldError("seconds and each of techniques must be as long as it", "calls")
        if any(later <= earlier for earlier, later in itertools.pairwise((0, *self.calls))):
            raise FieldError("it must rise from 1", "calls")


class HistoryRecorder:
    def __init__(self) -> None:
        self._calls = self._iterations = 0
        self._seconds = self._cost_s = 0.0
        # The technique in use is counted apart, so that most calls touch no dictionary.
        self._technique: str | None = None
        self._uses = 0
        self._counts: dict[str, int] = {}
        self._stride = self._due = 1
        self._marks: list[_Mark] = []
        self._opening: list[_Mark] = []
        self._timelines: dict[str, Timeline] = {}

    def add(self, technique: str, n: int, workers: int, seconds: float) -> bool:
        """Count a call. Its chunks are wanted if it is its technique's 1st, 2nd, 4th, 8th, ..."""
        if technique is not self._technique:
            if self._technique is not None:
                self._counts[self._technique] = self._uses
            self._technique, self._uses = technique, self._counts.get(technique, 0)
        self._uses += 1
        self._calls += 1
        self._iterations += n
        self._seconds += seconds
        self._cost_s += workers * seconds
        if self._calls == self._due:
            self._mark()
        return self._uses & (self._uses - 1) == 0

    def add_chunks(self, team: Sequence[Hashable], spans: Sequence[Span], seconds: float) -> None:
        """Of the call that was just counted. `team` has the label of each seat."""
        assert self._technique is not None
        seats: list[list[Span]] = [[] for _ in team[:MAX_LANES]]
        for span in spans:
            if span[0] < MAX_LANES:
                seats[span[0]].append(span)
        joined = max(1, math.ceil(sum(map(len, seats)) / MAX_BARS))
        lanes = tuple([_lane(team[at], own, joined) for at, own in enumerate(seats)])
        if self._technique not in self._timelines and len(self._timelines) >= KEPT_TIMELINES:
            del self._timelines[min(self._timelines, key=self._counts.__getitem__)]
        self._timelines[self._technique] = Timeline(
            self._technique, self._calls, seconds, len(spans), joined, len(team), lanes
        )

    def history(self) -> LoopHistory:
        now = self._now()
        by_call = {mark[0]: mark for mark in [*self._opening, *self._marks, now] if mark[0]}
        marks = list(by_call.values())
        most_used = sorted(self._timelines, key=now[2].__getitem__, reverse=True)
        return LoopHistory(
            int(self._iterations),
            self._cost_s,
            tuple([mark[0] for mark in marks]),
            tuple([round(mark[1], 9) for mark in marks]),
            {name: tuple([mark[2].get(name, 0) for mark in marks]) for name in now[2]},
            tuple([self._timelines[name] for name in most_used[:TOLD_TIMELINES]]),
        )

    def _now(self) -> _Mark:
        in_use = {} if self._technique is None else {self._technique: self._uses}
        return self._calls, self._seconds, self._counts | in_use

    def _mark(self) -> None:
        self._marks.append(self._now())
        if len(self._marks) == MAX_MARKS:
            self._opening = self._opening or self._marks[:OPENING_CALLS]
            self._marks, self._stride = self._marks[1::2], 2 * self._stride
        self._due += self._stride


def _lane(label: Hashable, spans: list[Span], joined: int) -> WorkerTimeline:
    starts_s, ends_s, start_s = [], [], math.inf
    # Results may be read together, but a chunk had ended when its worker began the next.
    for _, heard_s, computing_s, _ in reversed(spans):
        ends_s.append(min(heard_s, start_s))
        start_s = max(0.0, ends_s[-1] - computing_s)
        starts_s.append(start_s)
    starts_s.reverse()
    ends_s.reverse()
    firsts = range(0, len(spans), joined)
    return WorkerTimeline(
        _name(label),
        tuple([round(starts_s[at], 7) for at in firsts]),
        tuple([round(ends_s[min(at + joined, len(spans)) - 1], 7) for at in firsts]),
        sum(map(itemgetter(3), spans)),
        sum(map(itemgetter(2), spans)),
    )


def _name(label: Hashable) -> str:
    """On a cluster, a label is a node and a slot."""
    if isinstance(label, tuple):
        return "/".join(map(str, label))
    return f"worker {label}" if isinstance(label, int) else str(label)
