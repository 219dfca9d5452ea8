"""Holds the five Q-learners of Jenkus, Xia, Shafik and Yakovlev.

They are CE, AES, ITLT, ISLT and ISIT-TQL, and share one update. A state is a range of load, and an
action is a frequency. `reward` has their reward, and `parameters` their settings.
"""

import math
from collections import Counter
from collections.abc import Mapping
from random import Random
from typing import ClassVar

from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import (
    Decision,
    IntervalOutcome,
    Observation,
    Policy,
    PolicyConfig,
)
from joulepace.controller.governor.policies.heat_map import HeatMap, HeatMapColumn
from joulepace.controller.governor.policies.reward import reward
from joulepace.learning import exploration, transfer
from joulepace.learning.table import QTable, Row
from joulepace.wire.status import LearnedState

# Higher loads share the last state. With the default growth, no load comes near it.
MAX_STATES = 10_000
# The heat map is limited, since with a state for each user there may be thousands.
MAX_SHOWN_STATES = 60


def state_of(load: float, growth: float) -> int:
    """Return the state of a load. Bins are one user wide at first, and each is `growth` wider.

    So neighbouring states always have neighbouring numbers, which borrowing relies on. With a
    growth of 0, each number of users is its own state, as in the paper.
    """
    position = math.log1p(load * growth) / math.log1p(growth) if growth else load
    return math.floor(min(position + 0.5, MAX_STATES - 1))


def load_range(state: int, growth: float) -> tuple[float, float]:
    """Return the lowest load of a state, and the lowest of the next."""

    def load_at(position: float) -> float:
        return math.expm1(position * math.log1p(growth)) / growth if growth else position

    return max(0.0, load_at(state - 0.5)), load_at(state + 0.5)


class QLearner(Policy):
    """A Q-learner picks one frequency for each interval, from a table of rewards by load.

    It explores by softmax for as long as its updates are large. Its subclasses differ in how they
    explore, and in how they shorten the learning of a state that is new.
    """

    # It starts a new state from the rows of its neighbours.
    borrows: ClassVar[bool] = False
    # It starts a new state by probing a few frequencies, and interpolating between them.
    probes: ClassVar[bool] = False

    def __init__(self, config: PolicyConfig, rng: Random | None = None) -> None:
        super().__init__(config, rng)
        learning = config.learning
        actions = len(config.freqs_khz)
        self.table = QTable(actions, learning.initial_epsilon)
        self._learning = learning
        self._probe_points: list[int] = []
        if self.probes:
            self._probe_points = transfer.probe_points(actions, learning.a_min, learning.a_skip)

    def choose(self, load: float) -> Decision:
        state = self._state(load)
        if self.borrows and not self._is_settled(self.table.peek(state)):
            self._borrow(state)
        row = self.table.peek(state)
        probe = self._next_probe(row)
        if probe is not None:
            return Decision(probe, "probing a new load", is_probe=True)
        if self._rng.random() < row.epsilon:
            return Decision(self._explore(row), "exploring")
        if max(row.q) < 0:
            # This is not in the paper. After a slow spell, the least punished action may be one
            # that always misses by a little, and nothing would ever dislodge it.
            return self.best_known(load)
        return Decision(exploration.greedy(row.q, self._rng), "the best known for this load")

    def adjust(self, observation: Observation, decision: Decision) -> Decision:
        """Switch to full speed if the guard is on and the interval is about to miss its target."""
        config = self.config
        so_far = observation.so_far
        if not config.guard or decision.action == config.top or not so_far.has_enough_requests:
            return decision
        remaining = observation.sample.arrivals * observation.left_s / observation.span_s
        allowed_ms = latency_budget.allowed_ms(config.target, so_far, remaining, z_score=0)
        latency_ms = config.target.latency_ms(observation.sample.traffic) or 0.0
        if latency_ms > max(config.target.target_ms, allowed_ms):
            reason = "full speed, as the guard saw a miss coming"
            return Decision(config.top, reason, is_override=True)
        return decision

    def best_known(self, load: float) -> Decision:
        row = self.table.peek(self._state(load))
        if self._is_settled(row) and self._next_probe(row) is None and max(row.q) > 0:
            return Decision(_best_action(row), "the best known for this load")
        return Decision(self.config.top, "full speed, as nothing slower is known to be safe")

    def choose_idle(self) -> Decision:
        return Decision(0, "the slowest, as there is no traffic")

    def learn(self, outcome: IntervalOutcome) -> None:
        learning = self._learning
        state = self._state(outcome.load)
        next_value = max(self.table.peek(self._state(outcome.next_load)).q)
        td_target = self._reward(outcome.latency_ms) + learning.gamma * next_value
        td_error = self.table.update(state, outcome.ran_action, td_target, learning.alpha)
        row = self.table.edit(state)
        row.set_epsilon(self._next_epsilon(row, td_error))
        if outcome.decision.is_probe:
            # A probe counts for the action asked for, or it would never end on a throttled board.
            row.probes.append((outcome.decision.action, outcome.latency_ms))
            if self._next_probe(row) is None:
                latencies_ms = transfer.interpolate(row.probes, self.config.freqs_khz)
                q = [self._reward(latency_ms) for latency_ms in latencies_ms]
                self.table.transfer(state, q, "probed")

    def learned(self) -> list[LearnedState]:
        states = []
        for state, row in sorted(self.table.rows.items()):
            loads = self.config.signal, *load_range(state, self._learning.bin_growth)
            if self._next_probe(row) is None:
                freq_khz = self.config.freqs_khz[_best_action(row)]
                states.append(LearnedState(*loads, freq_khz, row.visits, row.origin))
            else:
                states.append(LearnedState(*loads, None, row.visits, "probing"))
        return states

    def heat_map(self, load: float | None) -> HeatMap:
        """Return the Q-values of the states that are nearest to the present load."""
        present = None if load is None else self._state(load)
        states = sorted(self.table.rows, key=lambda state: abs(state - (present or 0)))
        shown = sorted(states[:MAX_SHOWN_STATES])
        columns = [self._column(state, is_present=state == present) for state in shown]
        left_out = len(states) - len(shown)
        return HeatMap("q", self.config.signal, self.config.freqs_khz, columns, left_out)

    def learning_context(self) -> dict[str, object]:
        names = ("beta0", "beta1", "slack_unit", "slack_floor", "bin_growth")
        return {
            **super().learning_context(),
            **{name: getattr(self._learning, name) for name in names},
            "target_ms": self.config.target.target_ms,
            "load": self.config.signal,
        }

    def edited_rows(self) -> Mapping[int, Row]:
        return self.table.edited()

    def mark_rows_stored(self) -> None:
        self.table.mark_stored()

    def load_rows(self, rows: Mapping[int, Row]) -> None:
        self.table.load(rows)

    def _explore(self, row: Row) -> int:
        return exploration.softmax(row.q, self._learning.tau, self._rng)

    def _next_epsilon(self, row: Row, td_error: float) -> float:
        learning = self._learning
        delta = learning.delta or 1 / self.table.actions
        q_change = learning.alpha * td_error
        return exploration.adaptive_epsilon(row.epsilon, q_change, learning.sigma, delta)

    def _state(self, load: float) -> int:
        return state_of(load, self._learning.bin_growth)

    def _reward(self, latency_ms: float) -> float:
        return reward(latency_ms, self.config.target.target_ms, self._learning)

    def _is_settled(self, row: Row) -> bool:
        """Return whether a row is learned. After a transfer it is, even if its epsilon rises."""
        return row.origin != "explored" or row.epsilon < self._learning.c_epsilon

    def _next_probe(self, row: Row) -> int | None:
        """Return the action that a row must probe next, or None if it needs no more probes."""
        if row.origin != "explored":
            return None
        counts = Counter(action for action, _ in row.probes)
        for action in self._probe_points:
            if counts[action] < self._learning.n_times:
                return action
        return None

    def _borrow(self, state: int) -> None:
        """Start a state from its neighbours' rows, if enough of them have stopped exploring."""
        learning = self._learning
        donors = {}
        for neighbour in range(state - learning.s_dst, state + learning.s_dst + 1):
            row = self.table.rows.get(neighbour)
            if row and row.epsilon < learning.c_epsilon:
                donors[neighbour] = row.q
        below = len([donor for donor in donors if donor < state])
        above = len(donors) - below
        count = max(below, above) if learning.one_sided_donors else min(below, above)
        if count >= learning.s_min:
            q = transfer.blend(state, donors, learning.theta_low, learning.theta_high)
            self.table.transfer(state, q, "borrowed")

    def _column(self, state: int, is_present: bool) -> HeatMapColumn:
        row = self.table.rows[state]
        is_probing = self._next_probe(row) is not None
        if row.origin == "probed":
            probed = set(self._probe_points)
        else:
            probed = {action for action, _ in row.probes}
        return HeatMapColumn(
            *load_range(state, self._learning.bin_growth),
            origin="probing" if is_probing else row.origin,
            values=[value or None for value in row.q],
            best=None if is_probing or max(row.q) <= 0 else _best_action(row),
            is_present=is_present,
            visits=row.visits,
            marked=sorted(probed),
        )


class Ce(QLearner):
    """CE explores uniformly, and the less often the more a state has been visited."""

    def _explore(self, row: Row) -> int:
        return self._rng.randrange(self.table.actions)

    def _next_epsilon(self, row: Row, td_error: float) -> float:
        return exploration.counter_epsilon(row.visits, self._learning.theta)


class Aes(QLearner):
    """AES explores adaptively, and learns each state from nothing."""


class Itlt(QLearner):
    """ITLT is AES that starts a new state from its neighbours."""

    borrows = True


class Islt(QLearner):
    """ISLT is AES that starts a new state by probing."""

    probes = True


class IsitTql(QLearner):
    """ISIT-TQL is AES that starts a new state from its neighbours if it can, or else by probing."""

    borrows = True
    probes = True


def _best_action(row: Row) -> int:
    """Return the action with the highest value, and the faster one on a tie."""
    return max(range(len(row.q)), key=lambda action: (row.q[action], action))
