"""A service's side of the store: its policy's knowledge, its intervals, and their tally."""

import json

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import Interval
from joulepace.controller.governor.policies.base import Policy
from joulepace.controller.store.database import Store, TableKey


class ServiceHistory:
    """Of one service under one policy and target. Its methods raise `StoreError`."""

    def __init__(self, config: ServiceConfig, store: Store, watching: bool) -> None:
        self.last: Interval | None = None
        self._config = config
        self._store = store
        self.intervals, self._judged, self._met = store.count_intervals(
            config.name, config.policy, config.target_ms, watching
        )

    @property
    def qsr(self) -> float | None:
        return self._met / self._judged if self._judged else None

    def restore(self, policy: Policy) -> None:
        self._store.load_policy(self._key(policy), policy)

    def record(self, interval: Interval, policy: Policy, unix_s: float, basis: str) -> None:
        self.last = interval
        self.intervals += 1
        if interval.latency_ms is not None:
            self._judged += 1
            self._met += interval.latency_ms <= interval.target_ms
        labels = {
            "service": self._config.name,
            "policy": self._config.policy,
            "ended_unix_s": unix_s,
            "basis": None if interval.power_w is None else basis,
        }
        self._store.save_interval(labels, interval, self._key(policy), policy)

    def _key(self, policy: Policy) -> TableKey:
        setting = {"policy": self._config.policy, **policy.setting()}
        return TableKey(f"service:{self._config.name}", json.dumps(setting, sort_keys=True))
