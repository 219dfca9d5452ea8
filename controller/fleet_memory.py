"""Saves what the planner and the budgets have learned, and restores it at the next start."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from joulepace.common.schema import FieldError, Name, NonNegative, parse
from joulepace.controller.arbiter import Arbiter
from joulepace.controller.budgets.budget import Budget
from joulepace.controller.problems import Problems
from joulepace.controller.service import Service
from joulepace.controller.service_set import ServiceSet
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.store.records import LearningKey

SAVE_EVERY_S = 60.0
# A fall of a budget's `max_w_file` by more than this share is saved at once. Smaller ones wait, or
# a battery that runs down would be written to an SD card each second.
URGENT_FALL = 0.02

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
        self._has_failed = False
        self._restored: set[Service] = set()

    def restore(self, now_s: float) -> None:
        """Give the configured services and budgets what an earlier run has saved."""
        planner = self._arbiter.planner
        self._load(_RECORDS, lambda saved: planner.records.load(saved, now_s))
        self._load(_MAKES, planner.makes.load)
        self._restore_new_services()
        for name, budget in self._arbiter.keeper.budgets.items():
            self._load(_budget_key(name), partial(self._restore_budget, budget))

    def on_time(self, now_s: float) -> None:
        """Save, if that is due."""
        self._restore_new_services()
        budgets = self._arbiter.keeper.budgets.values()
        if now_s >= self._due_s or (not self._has_failed and any(map(self._is_urgent, budgets))):
            self.save(now_s)

    def save(self, now_s: float) -> None:
        """Store the parts that have changed."""
        self._due_s = now_s + SAVE_EVERY_S
        self._restore_new_services()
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
            self._has_failed = True
            return
        self._saved, self._has_failed = models, False
        self._problems.clear("the fleet")

    def _load(self, key: LearningKey, take: Callable[[Any], None]) -> None:
        try:
            for saved in self._store.load_models(key):
                take(saved)
        except (StoreError, FieldError, ValueError, TypeError, OverflowError) as error:
            self._problems.set(
                "the fleet", f"what was learned of the fleet cannot be read: {error}"
            )

    def _restore_new_services(self) -> None:
        """Give each service its daily pattern once, also if a reload has brought it back."""
        services = set(self._services.active.values())
        for service in services - self._restored:
            self._load(_pattern_key(service.name), service.governor.demand.forecast.pattern.load)
        self._restored = services

    def _restore_budget(self, budget: Budget, saved: object) -> None:
        kept = parse(_SavedBudget, saved, ignore_unknown=True)
        budget.restore(kept.shares_w, kept.file_w)
        # A node that does not come back may still be using its share.
        self._services.expect(filter(self._arbiter.keeper.covers, kept.shares_w))

    def _is_urgent(self, budget: Budget) -> bool:
        """Return whether a start from what is saved would have other nodes, or too high a limit."""
        saved = self._saved.get(_budget_key(budget.settings.name))
        if saved is None or saved["shares_w"].keys() != budget.shares_w.keys():
            return True
        saved_w = budget.settings.max_w if saved["file_w"] is None else saved["file_w"]
        return budget.max_w < (1 - URGENT_FALL) * min(saved_w, budget.settings.max_w)


def _pattern_key(service: str) -> LearningKey:
    return LearningKey(f"fleet:{service}", "daily pattern")


def _budget_key(budget: str) -> LearningKey:
    return LearningKey(f"budget:{budget}", "shares")
