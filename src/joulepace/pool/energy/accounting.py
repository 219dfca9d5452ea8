"""Books the nodes' power readings to whatever ran at the time. No I/O.

A sensor is slower than a call, so a loop pays for its share of each reading's span.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from joulepace.pool.energy.usage import EnergyUsage, NodeEnergy
from joulepace.wire.node_info import Basis, LentNode, Reading

# The last reading stands for the time since, until it is this late.
LATE_S = 2.5
# Less than this without readings is no news.
NOTABLE_GAP_S = 0.25
# A time of fewer refreshes says more about what came before it than about itself.
MIN_REFRESHES = 3


@dataclass
class _Line:
    """One account's use of one node."""

    # On the account's clock: how far it has been charged.
    charged_s: float
    energy_j: float = 0.0
    covered_s: float = 0.0
    gap_s: float = 0.0
    # The most that a bill has shown. It counts on the last reading, and the next may be lower.
    shown_j: float = 0.0

    def charge(self, seconds: float, power_w: float | None) -> None:
        self.charged_s += seconds
        if power_w is None:
            self.gap_s += seconds
        else:
            self.energy_j += power_w * seconds
            self.covered_s += seconds


@dataclass
class _Source:
    basis: Basis | None
    is_present: bool = True
    last: Reading | None = None
    heard_s: float = 0.0

    def power_w(self, now_s: float) -> float | None:
        return self.last.power_w if self.last and now_s - self.heard_s < LATE_S else None


class Account:
    def __init__(self, active_s: Callable[[float], float]) -> None:
        """`active_s(now_s)` is for how long its owner has run so far."""
        self.active_s = active_s
        self.lines: dict[str, _Line] = {}


class EnergyAccounting:
    def __init__(self) -> None:
        self._sources: dict[str, _Source] = {}
        self._accounts: weakref.WeakSet[Account] = weakref.WeakSet()

    def open(self, account: Account, now_s: float) -> None:
        """It is charged for as long as its owner keeps it."""
        self._accounts.add(account)
        for name, source in self._sources.items():
            if source.is_present:
                account.lines[name] = _Line(account.active_s(now_s))

    def on_nodes(self, nodes: Iterable[LentNode], now_s: float) -> None:
        present = {node.name: node.basis for node in nodes}
        for name, source in self._sources.items():
            if source.is_present and name not in present:
                source.is_present = False
                for account in self._accounts:
                    line = account.lines[name]
                    line.charge(_owed_s(account, line, now_s), source.power_w(now_s))
        for name, basis in present.items():
            if name not in self._sources or not self._sources[name].is_present:
                self._sources[name] = _Source(basis)
                for account in self._accounts:
                    account.lines.setdefault(name, _Line(0.0)).charged_s = account.active_s(now_s)

    def on_reading(self, reading: Reading, now_s: float) -> None:
        source = self._sources.get(reading.node)
        if not (source and source.is_present):
            return
        source.last, source.heard_s = reading, now_s
        for account in self._accounts:
            line = account.lines[reading.node]
            owed_s = _owed_s(account, line, now_s)
            line.charge(min(owed_s, reading.span_s), reading.power_w)
            # Readings arrive unevenly, so a little is left for the next one.
            if owed_s - reading.span_s > LATE_S:
                line.charge(owed_s - reading.span_s, None)

    def usage(self, account: Account, now_s: float) -> EnergyUsage:
        nodes, problems = [], []
        for name, booked in sorted(account.lines.items()):
            source, line = self._sources[name], _Line(**vars(booked))
            if source.is_present:
                line.charge(_owed_s(account, line, now_s), source.power_w(now_s))
            is_known = source.basis and (line.covered_s or line.shown_j or not line.gap_s)
            booked.shown_j = max(booked.shown_j, line.energy_j)
            nodes.append(NodeEnergy(name, booked.shown_j if is_known else None, source.basis))
            if problem := _problem(source, line):
                problems.append(f"{name}: {problem}")
        known_j = [each.energy_j for each in nodes if each.energy_j is not None]
        if not nodes or len(known_j) < len(nodes):
            return EnergyUsage(nodes=tuple(nodes), problems=tuple(problems))
        basis: Basis = "measured" if all(n.basis == "measured" for n in nodes) else "modelled"
        return EnergyUsage(
            energy_j=sum(known_j), basis=basis, nodes=tuple(nodes), problems=tuple(problems)
        )


def _owed_s(account: Account, line: _Line, now_s: float) -> float:
    return max(0.0, account.active_s(now_s) - line.charged_s)


def _problem(source: _Source, line: _Line) -> str | None:
    if not source.basis:
        return "it has no power sensor and no model; see `joulepace doctor` there"
    if line.gap_s > NOTABLE_GAP_S or (line.gap_s and not line.covered_s):
        why = f" ({source.last.problem})" if source.last and source.last.problem else ""
        return f"{line.gap_s:.2g} s have no reading, and are left out{why}"
    if source.last and 0 < line.covered_s < MIN_REFRESHES * source.last.refresh_s:
        return "the time is too short for its sensor, so the energy is a rough estimate"
    return None
