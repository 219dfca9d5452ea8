"""The five learners of Jenkus, Xia, Shafik and Yakovlev: CE, AES, ITLT, ISLT and ISIT-TQL.

They share one Q-learning update. CE explores uniformly, on a counter; the others by softmax, for
as long as the updates are large. ITLT adds borrowing, ISLT adds probing, and ISIT-TQL adds both.
"""

from collections import Counter
from random import Random

from joulepace.controller.governor.policies import latency_budget as guard
from joulepace.controller.governor.policies.base import (
    Decision,
    IntervalOutcome,
    Observation,
    Policy,
    PolicyConfig,
)
from joulepace.controller.governor.policies.heat_map import Column, HeatMap
from joulepace.controller.governor.policies.reward import reward
from joulepace.controller.governor.policies.states import load_range, state_of
from joulepace.learning import exploration, transfer
from joulepace.learning.table import Origin, QTable, Row
from joulepace.wire.status import LearnedState

# With a state for each user there may be thousands.
MAX_SHOWN_STATES = 60


class QLearner(Policy):
    table: QTable

    def __init__(
        self,
        task: PolicyConfig,
        rng: Random,
        *,
        counter: bool = False,
        borrows: bool = False,
        probes: bool = False,
    ) -> None:
        super().__init__(task)
        self._learning = learning = task.learning
        self.table = QTable(len(task.freqs_khz), learning.initial_epsilon)
        self._rng = rng
        self._counter = counter
        self._borrows = borrows
        points = transfer.probe_points(self.table.actions, learning.a_min, learning.a_skip)
        self._probe_points = points if probes else []

    def choose(self, load: float) -> Decision:
        state = self._state(load)
        if self._borrows and not self._is_settled(self.table.peek(state)):
            self._borrow(state)
        row = self.table.peek(state)
        if (probe := self._next_probe(row)) is not None:
            return Decision(probe, "probing a new load", is_probe=True)
        if self._rng.random() >= row.epsilon:
            if max(row.q) < 0:
                # Not in the paper. After a slow spell, the least punished action may be one that
                # always misses by a little, and nothing would ever dislodge it.
                return self.best_known(load)
            return Decision(exploration.greedy(row.q, self._rng), "the best known for this load")
        if self._counter:
            return Decision(self._rng.randrange(self.table.actions), "exploring")
        return Decision(exploration.softmax(row.q, self._learning.tau, self._rng), "exploring")

    def adjust(self, step: Observation, decision: Decision) -> Decision:
        objective, top = self.task.objective, self.task.top
        if not self.task.guard or decision.action == top or not step.so_far.is_telling:
            return decision
        coming = step.sample.arrivals * step.left_s / step.span_s
        latency_ms = objective.latency_ms(step.sample.traffic) or 0.0
        if latency_ms > max(
            objective.target_ms, guard.allowed_ms(objective, step.so_far, coming, 0)
        ):
            return Decision(top, "full speed, as the guard saw a miss coming", is_rescue=True)
        return decision

    def best_known(self, load: float) -> Decision:
        row = self.table.peek(self._state(load))
        if self._is_settled(row) and self._next_probe(row) is None and max(row.q) > 0:
            return Decision(_best(row), "the best known for this load")
        return Decision(self.task.top, "full speed, as nothing slower is known to be safe")

    def rest(self) -> Decision:
        return Decision(0, "the slowest, as there is no traffic")

    def learn(self, outcome: IntervalOutcome) -> None:
        learning = self._learning
        state = self._state(outcome.load)
        future = max(self.table.peek(self._state(outcome.next_load)).q)
        target = self._reward(outcome.latency_ms) + learning.gamma * future
        error = self.table.update(state, outcome.ran_action, target, learning.alpha)
        row = self.table.edit(state)
        if self._counter:
            row.epsilon = exploration.counter_epsilon(row.visits, learning.theta)
        else:
            delta = learning.delta or 1 / self.table.actions
            row.epsilon = exploration.adaptive_epsilon(
                row.epsilon, learning.alpha * error, learning.sigma, delta
            )
        if outcome.decision.is_probe:
            # Booked to what was asked for, or probing would never end on a throttled board.
            row.probes.append((outcome.decision.action, outcome.latency_ms))
            if self._next_probe(row) is None:
                latencies_ms = transfer.interpolate(row.probes, self.task.freqs_khz)
                _seed(row, [self._reward(each) for each in latencies_ms], "probed")

    def learned(self) -> list[LearnedState]:
        def describe(state: int, row: Row) -> LearnedState:
            loads = self.task.signal, *load_range(state, self._learning.bin_growth)
            if self._next_probe(row) is not None:
                return LearnedState(*loads, None, row.visits, "probing")
            return LearnedState(*loads, self.task.freqs_khz[_best(row)], row.visits, row.origin)

        return [describe(state, row) for state, row in sorted(self.table.rows.items())]

    def heat_map(self, load: float | None) -> HeatMap:
        present = None if load is None else self._state(load)

        def column(state: int) -> Column:
            row = self.table.rows[state]
            is_probing = self._next_probe(row) is not None
            probed = self._probe_points if row.origin == "probed" else [at for at, _ in row.probes]
            return Column(
                *load_range(state, self._learning.bin_growth),
                origin="probing" if is_probing else row.origin,
                values=[each or None for each in row.q],
                best=None if is_probing or max(row.q) <= 0 else _best(row),
                is_present=state == present,
                visits=row.visits,
                marked=sorted(set(probed)),
            )

        states = sorted(self.table.rows, key=lambda state: abs(state - (present or 0)))
        columns = [column(state) for state in sorted(states[:MAX_SHOWN_STATES])]
        left_out = len(states) - len(columns)
        return HeatMap("q", self.task.signal, self.task.freqs_khz, columns, left_out)

    def setting(self) -> dict[str, object]:
        names = ("beta0", "beta1", "slack_unit", "slack_floor", "bin_growth")
        return {
            **super().setting(),
            **{name: getattr(self._learning, name) for name in names},
            "target_ms": self.task.objective.target_ms,
            "load": self.task.signal,
        }

    def _state(self, load: float) -> int:
        return state_of(load, self._learning.bin_growth)

    def _reward(self, latency_ms: float) -> float:
        return reward(latency_ms, self.task.objective.target_ms, self._learning)

    def _is_settled(self, row: Row) -> bool:
        """A row that had a transfer never gets a second one, even if its epsilon rises again."""
        return row.origin != "explored" or row.epsilon < self._learning.c_epsilon

    def _next_probe(self, row: Row) -> int | None:
        if row.origin != "explored":
            return None
        done = Counter(action for action, _ in row.probes)
        return next((at for at in self._probe_points if done[at] < self._learning.n_times), None)

    def _borrow(self, state: int) -> None:
        learning = self._learning
        donors = {
            other: row.q
            for other in range(state - learning.s_dst, state + learning.s_dst + 1)
            if (row := self.table.rows.get(other)) and row.epsilon < learning.c_epsilon
        }
        below = sum(other < state for other in donors)
        sides = (below, len(donors) - below)
        if (max(sides) if learning.one_sided_donors else min(sides)) >= learning.s_min:
            q = transfer.blend(state, donors, learning.theta_low, learning.theta_high)
            _seed(self.table.edit(state), q, "borrowed")


def _seed(row: Row, q: list[float], origin: Origin) -> None:
    row.q, row.origin, row.epsilon, row.probes = q, origin, 0.0, []


def _best(row: Row) -> int:
    """The faster action on a tie."""
    return max(range(len(row.q)), key=lambda action: (row.q[action], action))
