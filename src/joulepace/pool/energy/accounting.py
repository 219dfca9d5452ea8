"""Charges the nodes' power readings to whatever ran at the time. It does no I/O."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping

from joulepace.pool.energy.usage import EnergyUsage, NodeEnergy
from joulepace.wire.node_info import Basis, LentNode, Reading

# A node's last reading also stands for the time since, until it is this old.
MAX_READING_AGE_S = 2.5
# Up to this much time without readings is not reported as a problem.
MAX_UNREPORTED_MISSING_S = 0.25
# Over fewer refreshes of its sensor, a node's readings mostly show what ran before.
MIN_REFRESHES = 3


class _NodeReadings:
    """Holds the latest reading of one node, and whether the pool still has that node."""

    def __init__(self, basis: Basis | None) -> None:
        self.basis = basis
        self.is_present = True
        self.latest: Reading | None = None
        self._received_s = 0.0

    def on_reading(self, reading: Reading, now_s: float) -> None:
        self.latest = reading
        self._received_s = now_s

    def on_left(self) -> None:
        self.is_present = False

    def power_w(self, now_s: float) -> float | None:
        """Return the power of the latest reading, or None if there is no recent one."""
        if self.latest and now_s - self._received_s < MAX_READING_AGE_S:
            return self.latest.power_w
        return None


class _NodeCharges:
    """Sums what one account has been charged for one node.

    Each `active_s` is the time for which the account's owner has run so far.
    """

    def __init__(self) -> None:
        self._charged_until_s = 0.0
        self._energy_j = 0.0
        # These are the times that were charged with a reading, and without one.
        self._covered_s = 0.0
        self._missing_s = 0.0
        # A report extrapolates the latest reading, and must not fall if the next one is lower.
        self._max_reported_j = 0.0

    def skip_to(self, active_s: float) -> None:
        """Leave the time so far uncharged, because the pool did not have the node."""
        self._charged_until_s = active_s

    def charge_until(self, active_s: float, power_w: float | None) -> None:
        """Charge all the time that is still uncharged at one power, which may be unknown."""
        self._charge(self._uncharged_s(active_s), power_w)

    def charge_reading(self, active_s: float, reading: Reading) -> None:
        """Charge as much of the uncharged time as the reading spans."""
        uncharged_s = self._uncharged_s(active_s)
        self._charge(min(uncharged_s, reading.span_s), reading.power_w)
        # Readings arrive unevenly, so a short remainder is left for the next one.
        if uncharged_s - reading.span_s > MAX_READING_AGE_S:
            self._charge(uncharged_s - reading.span_s, None)

    def report(
        self, node: _NodeReadings, active_s: float, now_s: float
    ) -> tuple[float | None, str | None]:
        """Return the joules up to now, or None if they are unknown, and any problem with them."""
        # The extrapolation goes into a copy, since the next reading will replace it.
        estimate = copy.copy(self)
        if node.is_present:
            estimate.charge_until(active_s, node.power_w(now_s))
        is_known = node.basis and (
            estimate._covered_s or self._max_reported_j or not estimate._missing_s
        )
        self._max_reported_j = max(self._max_reported_j, estimate._energy_j)
        return self._max_reported_j if is_known else None, estimate._problem(node)

    def _uncharged_s(self, active_s: float) -> float:
        return max(0.0, active_s - self._charged_until_s)

    def _charge(self, seconds: float, power_w: float | None) -> None:
        self._charged_until_s += seconds
        if power_w is None:
            self._missing_s += seconds
        else:
            self._energy_j += power_w * seconds
            self._covered_s += seconds

    def _problem(self, node: _NodeReadings) -> str | None:
        if not node.basis:
            return "it has no power sensor and no model; see `joulepace doctor` there"
        if self._missing_s > MAX_UNREPORTED_MISSING_S or (self._missing_s and not self._covered_s):
            why = f" ({node.latest.problem})" if node.latest and node.latest.problem else ""
            return f"{self._missing_s:.2g} s have no reading, and are left out{why}"
        if node.latest and 0 < self._covered_s < MIN_REFRESHES * node.latest.refresh_s:
            return "the time is too short for its sensor, so the energy is a rough estimate"
        return None


class Account:
    """An account collects the energy of one loop, or of a whole pool, node by node.

    It is charged only for the time in which its owner runs. `EnergyAccounting` calls its methods.
    """

    def __init__(self, active_s: Callable[[float], float]) -> None:
        """Take `active_s(now_s)`, which returns the time for which the owner has run so far."""
        self._active_s_at = active_s
        self._charges: dict[str, _NodeCharges] = {}

    def on_node_joined(self, name: str, now_s: float) -> None:
        """Charge for a node from now on."""
        self._charges.setdefault(name, _NodeCharges()).skip_to(self._active_s_at(now_s))

    def on_node_left(self, name: str, power_w: float | None, now_s: float) -> None:
        """Charge for the time since a node's last reading, since no more will come."""
        self._charges[name].charge_until(self._active_s_at(now_s), power_w)

    def on_reading(self, reading: Reading, now_s: float) -> None:
        """Charge for the owner's share of a reading."""
        self._charges[reading.node].charge_reading(self._active_s_at(now_s), reading)

    def report(self, readings: Mapping[str, _NodeReadings], now_s: float) -> EnergyUsage:
        """Return the energy up to now, with each node's latest reading extrapolated."""
        nodes = []
        problems = []
        for name, charges in sorted(self._charges.items()):
            energy_j, problem = charges.report(readings[name], self._active_s_at(now_s), now_s)
            nodes.append(NodeEnergy(name, energy_j, readings[name].basis))
            if problem:
                problems.append(f"{name}: {problem}")
        known_j = [node.energy_j for node in nodes if node.energy_j is not None]
        if not nodes or len(known_j) < len(nodes):
            return EnergyUsage(nodes=tuple(nodes), problems=tuple(problems))
        basis: Basis = "measured" if all(node.basis == "measured" for node in nodes) else "modelled"
        return EnergyUsage(
            energy_j=sum(known_j), basis=basis, nodes=tuple(nodes), problems=tuple(problems)
        )


class EnergyAccounting:
    """Follows a pool's nodes, and passes each of their readings to every open account.

    A sensor is slower than a call, so no reading belongs to one loop. Each account is charged at
    the reading's power for the time in which its owner has run.
    """

    def __init__(self) -> None:
        self._nodes: dict[str, _NodeReadings] = {}
        self._accounts: weakref.WeakSet[Account] = weakref.WeakSet()

    def open(self, account: Account, now_s: float) -> None:
        """Charge an account from now on, for as long as its owner keeps a reference to it."""
        self._accounts.add(account)
        for name, node in self._nodes.items():
            if node.is_present:
                account.on_node_joined(name, now_s)

    def on_nodes(self, nodes: Iterable[LentNode], now_s: float) -> None:
        """Take the whole list of the nodes that the pool has from now on."""
        basis_by_name = {node.name: node.basis for node in nodes}
        for name, node in self._nodes.items():
            if node.is_present and name not in basis_by_name:
                node.on_left()
                for account in self._accounts:
                    account.on_node_left(name, node.power_w(now_s), now_s)
        for name, basis in basis_by_name.items():
            if name not in self._nodes or not self._nodes[name].is_present:
                self._nodes[name] = _NodeReadings(basis)
                for account in self._accounts:
                    account.on_node_joined(name, now_s)

    def on_reading(self, reading: Reading, now_s: float) -> None:
        """Charge a reading to the accounts, unless the pool does not have its node."""
        node = self._nodes.get(reading.node)
        if node and node.is_present:
            node.on_reading(reading, now_s)
            for account in self._accounts:
                account.on_reading(reading, now_s)

    def usage(self, account: Account, now_s: float) -> EnergyUsage:
        """Return the energy of an account up to now."""
        return account.report(self._nodes, now_s)
