"""`q-learning` and `sarsa`."""

from collections import deque
from collections.abc import Mapping, Sequence
from random import Random

from joulepace.learning.exploration import greedy
from joulepace.learning.table import QTable
from joulepace.pool.scheduling.selectors.base import Learner, Run

# One execution disturbed by another process must not bury a good technique for good.
WORST_REWARD = -2.0


class TdSelector(Learner):
    """Q-learning or SARSA after Dhandayuthapani (2004): the state is the last technique used.

    It first tries each technique once after each, then takes the best but for a share `epsilon`.
    The reward is 1 - cost / (least recent cost): free of units, and 0 for the best. An untried
    action's Q is 0 too, so when the favourite slows down, its rivals are tried again.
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
        self.table = QTable(len(techniques))
        self._techniques = techniques
        self._rng = rng
        self._on_policy = on_policy
        self._alpha, self._gamma, self._epsilon = alpha, gamma, epsilon
        self._tour = deque(pair_tour(len(techniques)))
        self._recent_costs: deque[float] = deque(maxlen=len(self._tour))
        self._state = self._tour[-1]
        self._action = self._tour.popleft()

    def choose(self) -> str:
        return self._techniques[self._action]

    def learn(self, run: Run) -> None:
        cost = run.workers * run.seconds / run.n
        self._recent_costs.append(cost)
        least = min(self._recent_costs)
        reward = max(1 - cost / least, WORST_REWARD) if least > 0 else 0.0
        next_state = self._action
        next_q = self.table.peek(next_state).q
        # SARSA needs the next action for its update. Q-learning picks it from the updated table.
        next_action = self._pick(next_q) if self._on_policy else None
        future = max(next_q) if next_action is None else next_q[next_action]
        self.table.update(self._state, self._action, reward + self._gamma * future, self._alpha)
        self._state = next_state
        self._action = (
            self._pick(self.table.peek(next_state).q) if next_action is None else next_action
        )

    def on_new_speeds(self) -> None:
        self._recent_costs.clear()

    def memory(self) -> dict[str, float]:
        names = self._techniques
        return {
            f"{names[state]} {name}": q
            for state, row in self.table.rows.items()
            for name, q in zip(names, row.q, strict=True)
        } | ({"untried": len(self._tour)} if self.table.rows else {})

    def recall(self, memory: Mapping[str, float], is_borrowed: bool) -> None:
        names = self._techniques
        for state, last in enumerate(names):
            self.table.edit(state).q = [memory.get(f"{last} {name}", 0.0) for name in names]
        while len(self._tour) > max(memory.get("untried", 0), 0):
            self._state, self._action = self._action, self._tour.popleft()
        if not self._tour:
            self._action = self._pick(self.table.peek(self._state).q)

    def _pick(self, q: Sequence[float]) -> int:
        if self._tour:
            return self._tour.popleft()
        if self._rng.random() < self._epsilon:
            return self._rng.randrange(len(q))
        return greedy(q, self._rng)


def pair_tour(count: int) -> list[int]:
    """A cycle in which each ordered pair of 0 .. count - 1 is adjacent once (de Bruijn)."""
    tour = []
    for low in range(count):
        tour.append(low)
        for high in range(low + 1, count):
            tour += [low, high]
    return tour
