"""Keeps one budget: it turns its nodes' reports into a share for each. It does no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from joulepace.controller.budgets.division import MIN_WEIGHT_W, Claim, divide
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.controller.planning.requests import BOOT_FACTOR, Allowance
from joulepace.wire.power_limit import LimitReport, Shed

# A node that is "lost" is offline and may be running. One that is "waking" is about to boot, or
# is booting.
Presence = Literal["online", "lost", "off", "waking"]

# The shares are set anew this often.
PERIOD_S = 1.0
# A node's use follows a rise at once, and a fall by this share in each period.
FALL_SHARE = 0.5
# A node that is held back asks for this much more than it uses: a share of what it draws above its
# floor, and a share of the floor. One that is not asks for the second pair.
GROWTH_SHARES = (0.5, 0.05)
MARGIN_SHARES = (0.1, 0.01)
# A floor is the lowest reading, and rises by this share in each period, in case that was wrong.
FLOOR_RECOVERY = 0.0005
# A node that is lost keeps its share, so none is given much more than it could use: this many times
# its highest reading, or else its part of the budget if all nodes were on.
PEAK_FACTOR = 1.5
# A share that would grow by less than this is left as it is, which spares orders.
MIN_GROWTH = 0.002

_SHED_ORDER: tuple[Shed, ...] = ("nothing", "batch", "frequency", "everything")


class NodeUse(NamedTuple):
    """This is what a budget is told about one of its nodes."""

    presence: Presence
    power_w: float | None = None
    # This says whether its agent can keep to a limit, and this what it reports about one.
    can_limit: bool = False
    limit: LimitReport | None = None
    # This is batch work's share of its busy time, or None if it has no workers on loan.
    batch_share: float | None = None
    # Its make draws this much at rest.
    rest_w: float = 0.0
    # This says whether a node that is waking has been sent its wake-up.
    is_woken: bool = False


@dataclass
class _Usage:
    use_w: float
    floor_w: float
    peak_w: float = 0.0

    def observe(self, power_w: float) -> None:
        self.peak_w = max(self.peak_w, power_w)
        self.use_w = max(power_w, self.use_w + FALL_SHARE * (power_w - self.use_w))
        self.floor_w = min(self.floor_w * (1 + FLOOR_RECOVERY) or power_w, power_w)


class Budget:
    """A budget divides its watts among its nodes, each of which then keeps to its share itself.

    So it needs no model of their power, and holds whatever becomes of the controller. Watts move to
    a node only after another has confirmed that it has given them up. A node that is lost keeps its
    share, since it may still be using it.
    """

    def __init__(self, settings: BudgetSettings) -> None:
        self.settings = settings
        # This is the last share of each node that can be limited, or was until it was lost.
        self.shares_w: dict[str, float] = {}
        # This is the last number that was read from `max_w_file`.
        self.file_w: float | None = None
        self.uses: Mapping[str, NodeUse] = {}
        self.allowance = Allowance(settings.name, settings.max_w, {}, settings.max_w)
        self._usage: dict[str, _Usage] = {}
        self._funded: set[str] = set()

    @property
    def max_w(self) -> float:
        """Return the limit that is in force."""
        return min(self.settings.max_w, math.inf if self.file_w is None else self.file_w)

    @property
    def power_w(self) -> float:
        """Return the sum of the readings that there are."""
        return sum(use.power_w or 0.0 for use in self.uses.values())

    @property
    def shed(self) -> Shed:
        """Return the most that any of its nodes is giving up."""
        sheds = (
            use.limit.shed for use in self.uses.values() if use.limit and not use.limit.is_blind
        )
        return max(sheds, key=_SHED_ORDER.index, default="nothing")

    def reconfigure(self, settings: BudgetSettings) -> None:
        """Take on reloaded settings."""
        if settings.max_w_file != self.settings.max_w_file:
            self.file_w = None
        self.settings = settings

    def restore(self, shares_w: Mapping[str, float], file_w: float | None) -> None:
        """Take over what an earlier run had handed out and had last read."""
        self.shares_w = dict(shares_w)
        self.file_w = file_w if self.settings.max_w_file else None

    def set_file_w(self, watts: float) -> None:
        """Take a number that was read from `max_w_file`."""
        self.file_w = watts

    def may_wake(self, node: str) -> bool:
        """Return whether the other nodes have made room for this one to boot."""
        return node in self._funded

    def _keep_unconfirmed_shares(self, uses: Mapping[str, NodeUse]) -> None:
        """Take back the cuts that the nodes which have just been lost may never have heard of."""
        for node, before in self.uses.items():
            if before.limit and node in uses and uses[node].presence == "lost":
                self.shares_w[node] = max(self.shares_w.get(node, 0.0), before.limit.max_w)

    def on_time(self, uses: Mapping[str, NodeUse]) -> None:
        """Set the shares anew, from the present state of all its nodes."""
        self._keep_unconfirmed_shares(uses)
        self.uses = uses
        for node, use in uses.items():
            if use.presence == "online" and use.power_w is not None:
                self._usage.setdefault(node, _Usage(use.power_w, use.power_w)).observe(use.power_w)
        floors_w = (
            self._usage[node].floor_w if node in self._usage else use.rest_w
            for node, use in uses.items()
        )
        watts_per_floor = self.max_w / max(sum(floors_w), MIN_WEIGHT_W)
        claims = {node: self._claim(node, use, watts_per_floor) for node, use in uses.items()}
        self._usage = {node: usage for node, usage in self._usage.items() if node in uses}
        waking = self._admit_waking(claims)
        wanted_w = divide(self.max_w, claims)
        held_w = {
            node: self._held_w(node, wanted_w[node]) if claim.is_limited else claim.fixed_w
            for node, claim in claims.items()
        }
        free_w = self.max_w - sum(held_w.values())
        has_room = free_w >= -MIN_GROWTH * self.max_w
        self._funded = waking if has_room else waking & self._funded
        asked_w = sum(max(wanted_w[node] - held_w[node], 0.0) for node in uses)
        granted = min(max(free_w, 0.0) / asked_w, 1.0) if asked_w else 0.0
        shares_w = {}
        for node, use in uses.items():
            old_w = self.shares_w.get(node)
            if claims[node].is_limited:
                more_w = granted * max(wanted_w[node] - held_w[node], 0.0)
                new_w = min(wanted_w[node], held_w[node] + more_w)
                is_slight = old_w is not None and 0 < new_w - old_w < MIN_GROWTH * old_w
                shares_w[node] = old_w if is_slight and old_w else new_w
            elif use.presence == "lost" and old_w is not None:
                shares_w[node] = old_w
        self.shares_w = shares_w
        needs_w = {node: claim.service_w for node, claim in claims.items()}
        left_w = self.max_w - sum(needs_w.values())
        self.allowance = Allowance(self.settings.name, self.max_w, needs_w, left_w)

    def _admit_waking(self, claims: dict[str, Claim]) -> set[str]:
        """Return the nodes for whose boot room can be made, and take the others' claims back.

        Reserving watts for a boot that can never be afforded would only starve the running nodes.
        """
        waiting = [node for node, use in self.uses.items() if use.presence == "waking"]
        admitted = {node for node in waiting if node in self._funded or self.uses[node].is_woken}
        wanted = {node: claims[node] for node in waiting if node not in admitted}
        claims.update({node: Claim.fixed(self.uses[node].power_w or 0.0) for node in wanted})
        room_w = self.max_w - sum(max(each.fixed_w, each.floor_w) for each in claims.values())
        for node, claim in wanted.items():
            if claim.fixed_w - claims[node].fixed_w <= room_w:
                room_w -= claim.fixed_w - claims[node].fixed_w
                claims[node] = claim
                admitted.add(node)
        return admitted

    def _held_w(self, node: str, wanted_w: float) -> float:
        """Return what a node may use before any raise: until it confirms a cut, its old share."""
        limit = self.uses[node].limit
        return max(min(wanted_w, self.shares_w.get(node, wanted_w)), limit.max_w if limit else 0.0)

    def _claim(self, node: str, use: NodeUse, watts_per_floor: float) -> Claim:
        usage = self._usage.get(node)
        if use.presence == "off":
            return Claim.fixed(use.power_w or 0.0)
        if use.presence == "waking":
            return Claim.fixed(max(BOOT_FACTOR * use.rest_w, use.power_w or 0.0))
        if use.presence == "lost":
            # A plug still shows what a node draws when its agent is gone.
            reserved_w = self.shares_w.get(node, usage.use_w if usage else 0.0)
            return Claim.fixed(reserved_w if use.power_w is None else use.power_w)
        if not use.can_limit:
            return Claim.fixed(usage.use_w if usage else 0.0)
        if usage is None or use.power_w is None:
            # Without a reading it holds a ceiling that suits its share, so that must not move.
            kept_w = self.shares_w.get(node, use.limit.max_w if use.limit else 0.0)
            floor_w = min(usage.floor_w, kept_w) if usage else kept_w
            return Claim(floor_w, floor_w, kept_w, kept_w, kept_w)
        most_w = max(PEAK_FACTOR * usage.peak_w, watts_per_floor * max(usage.floor_w, MIN_WEIGHT_W))
        return _claim_by_use(usage, use)._replace(most_w=most_w)


def _claim_by_use(usage: _Usage, use: NodeUse) -> Claim:
    """Ask for a little more than the node uses, or for much more where it is held back."""
    shed = use.limit.shed if use.limit else "nothing"
    floor_w = usage.floor_w

    def with_more(watts: float, is_held_back: bool) -> float:
        of_excess, of_floor = GROWTH_SHARES if is_held_back else MARGIN_SHARES
        return watts + of_excess * (watts - floor_w) + of_floor * floor_w

    own_w = floor_w + (usage.use_w - floor_w) * (1 - (use.batch_share or 0.0))
    service_w = with_more(own_w, shed in ("frequency", "everything"))
    batch_w = with_more(usage.use_w, shed != "nothing") if use.batch_share is not None else 0.0
    # With nothing left to give up, it draws what it draws, and the others must make up for that.
    fixed_w = (use.power_w or 0.0) if shed == "everything" else 0.0
    return Claim(fixed_w, floor_w, service_w, max(batch_w, service_w))
