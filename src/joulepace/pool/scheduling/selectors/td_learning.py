"""Implements `q-learning` and `sarsa`, which choose techniques by temporal-difference learning."""

from collections import deque
from collections.abc import Mapping, Sequence
from random import Random

from joulepace.learning.exploration import greedy
from joulepace.learning.table import QTable
from joulepace.pool.scheduling.selectors.base import Learner, Run

# One call that another process has disturbed must not rule out a good technique for ever.
MIN_REWARD = -2.0


class TdSelector(Learner):
    """Chooses techniques by Q-learning or SARSA, after Dhandayuthapani (2004).

    The state is the technique of the last call, and the action is that of the next. It first tries
    each technique once after each, and is epsilon-greedy from then on.

    The reward is 1 - cost / (lowest recent cost), which has no unit and is 0 for the best. An
    untried action's Q is 0 too, so when the best technique slows down, the others are tried again.
    """

    def __init__(
        self,
        techniques: Sequence[str],
        rng: Random,
        on_policy: bool,
        alpha: float = 0.3,
        gamma: float = 0.1,
        epsilon: float = 0.03,
    ) -> None:
        """Learn by SARSA if `on_policy`, and otherwise by Q-learning."""
        self.table = QTable(len(techniques))
        self._techniques = techniques
        self._rng = rng
        self._on_policy = on_policy
        self._alpha = alpha
        self._gamma = gamma
        self._epsilon = epsilon
        # Taking these actions in order visits each pair of a state and an action once.
        self._untried = deque(de_bruijn_cycle(len(techniques)))
        self._recent_costs: deque[float] = deque(maxlen=len(self._untried))
        self._state = self._untried[-1]
        self._action = self._untried.popleft()

    def choose(self) -> str:
        return self._techniques[self._action]

    def learn(self, run: Run) -> None:
        cost = run.workers * run.seconds / run.n
        self._recent_costs.append(cost)
        lowest_cost = min(self._recent_costs)
        reward = max(1 - cost / lowest_cost, MIN_REWARD) if lowest_cost > 0 else 0.0
        next_state = self._action
        next_q = self.table.peek(next_state).q
        # SARSA needs the next action for its update. Q-learning picks it from the updated table.
        if self._on_policy:
            next_action = self._pick_action(next_state)
            self._update(reward, next_q[next_action])
        else:
            self._update(reward, max(next_q))
            next_action = self._pick_action(next_state)
        self._state = next_state
        self._action = next_action

    def on_new_speeds(self) -> None:
        self._recent_costs.clear()

    def profile_values(self) -> dict[str, float]:
        """Return each Q under the key "STATE ACTION", and the number of pairs still untried."""
        names = self._techniques
        values = {
            f"{names[state]} {name}": q
            for state, row in self.table.rows.items()
            for name, q in zip(names, row.q, strict=True)
        }
        if values:
            values["untried"] = len(self._untried)
        return values

    def recall(self, values: Mapping[str, float], is_borrowed: bool) -> None:
        names = self._techniques
        for state, state_name in enumerate(names):
            q = [values.get(f"{state_name} {name}", 0.0) for name in names]
            self.table.transfer(state, q, "borrowed" if is_borrowed else "explored")
        while len(self._untried) > max(values.get("untried", 0), 0):
            self._state = self._action
            self._action = self._untried.popleft()
        if not self._untried:
            self._action = self._pick_action(self._state)

    def _update(self, reward: float, next_value: float) -> None:
        self.table.update(self._state, self._action, reward + self._gamma * next_value, self._alpha)

    def _pick_action(self, state: int) -> int:
        if self._untried:
            return self._untried.popleft()
        if self._rng.random() < self._epsilon:
            return self._rng.randrange(len(self._techniques))
        return greedy(self.table.peek(state).q, self._rng)


def de_bruijn_cycle(count: int) -> list[int]:
    """Return a cycle in which each ordered pair of the numbers below `count` is adjacent once."""
    cycle = []
    for low in range(count):
        cycle.append(low)
        for high in range(low + 1, count):
            cycle += [low, high]
    return cycle
