"""Saves what the planner and the budgets have learned, and restores it at the next start."""

from dataclasses import dataclass
from typing import Any

from joulepace.common.schema import FieldError, Name, NonNegative, parse
from joulepace.controller.arbiter import Arbiter
from joulepace.controller.problems import Problems
from joulepace.controller.service_set import ServiceSet
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.store.records import LearningKey

SAVE_EVERY_S = 60.0

_RECORDS = LearningKey("fleet", "power records")
_MAKES = LearningKey("fleet", "makes")


@dataclass(frozen=True)
class _SavedBudget:
    shares_w: dict[Name, NonNegative]
    file_w: NonNegative | None


class FleetMemory:
    """The memory holds boot times, makes' power, daily patterns and the nodes' shares of budgets.

    All of it can be learned again, so a part that cannot be read is reported and left out.
    """

    def __init__(
        self, store: Store, arbiter: Arbiter, services: ServiceSet, problems: Problems
    ) -> None:
        self._store = store
        self._arbiter = arbiter
        self._services = services
        self._problems = problems
        self._saved: dict[LearningKey, Any] = {}
        self._due_s = 0.0

    def restore(self, now_s: float) -> None:
        """Give the configured services and budgets what an earlier run has saved."""
        planner = self._arbiter.planner
        try:
            for saved in self._store.load_models(_RECORDS):
                planner.records.load(saved, now_s)
            for saved in self._store.load_models(_MAKES):
                planner.makes.load(saved)
            for name, service in self._services.active.items():
                for saved in self._store.load_models(_pattern_key(name)):
                    service.governor.demand.forecast.pattern.load(saved)
            for name, budget in self._arbiter.keeper.budgets.items():
                for saved in self._store.load_models(_budget_key(name)):
                    kept = parse(_SavedBudget, saved, ignore_unknown=True)
                    budget.restore(kept.shares_w, kept.file_w)
                    # A node that does not come back may still be using its share.
                    self._services.expect(filter(self._arbiter.keeper.covers, kept.shares_w))
        except (StoreError, FieldError, ValueError, TypeError, OverflowError) as error:
            self._problems.set(
                "the fleet", f"what was learned of the fleet cannot be read: {error}"
            )

    def on_time(self, now_s: float) -> None:
        """Save, if that is due."""
        if now_s >= self._due_s or self._has_unsaved_cut():
            self.save(now_s)

    def save(self, now_s: float) -> None:
        """Store the parts that have changed."""
        self._due_s = now_s + SAVE_EVERY_S
        planner, budgets = self._arbiter.planner, self._arbiter.keeper.budgets
        models: dict[LearningKey, Any] = {}
        for name, service in self._services.active.items():
            if service.has_parking:
                models[_pattern_key(name)] = service.governor.demand.forecast.pattern.export()
        if models:
            models |= {_RECORDS: planner.records.export(now_s), _MAKES: planner.makes.export()}
        for name, budget in budgets.items():
            models[_budget_key(name)] = vars(_SavedBudget(budget.shares_w, budget.file_w))
        changed = {key: model for key, model in models.items() if model != self._saved.get(key)}
        if not changed:
            return
        try:
            self._store.save_models(changed)
        except StoreError as error:
            self._problems.set(
                "the fleet", f"what is learned of the fleet is not being saved: {error}"
            )
            return
        self._saved = models
        self._problems.clear("the fleet")

    def _has_unsaved_cut(self) -> bool:
        """Return whether a crash would raise a budget, if its file could then not be read."""
        for name, budget in self._arbiter.keeper.budgets.items():
            saved_w = self._saved.get(_budget_key(name), {}).get("file_w")
            if budget.file_w is not None and (saved_w is None or budget.file_w < saved_w):
                return True
        return False


def _pattern_key(service: str) -> LearningKey:
    return LearningKey(f"fleet:{service}", "daily pattern")


def _budget_key(budget: str) -> LearningKey:
    return LearningKey(f"budget:{budget}", "shares")
