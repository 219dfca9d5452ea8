"""A node's share of a power budget, and what the node reports about keeping to it."""

from dataclasses import dataclass
from typing import Literal

from joulepace.common.schema import Name, Share
from joulepace.wire.node_info import Amount

# Each step includes those before it. After "everything", the node has nothing left to give up.
Shed = Literal["nothing", "batch", "frequency", "everything"]


@dataclass(frozen=True)
class PowerLimit:
    """A limit is the mean power that a node must keep to. Unlike a lease, it never lapses."""

    budget: Name
    max_w: Amount
    # A node whose meter is elsewhere is told the latest reading, and how often there is a new one.
    metered_w: Amount | None = None
    meter_refresh_s: Amount = 0.0


@dataclass(frozen=True)
class LimitReport:
    """This says which limit a node keeps to, and what it gives up for that."""

    max_w: Amount
    shed: Shed
    # Its ceiling lies this far from its lowest frequency to its highest.
    speed_share: Share
    # Without a reading, it holds a ceiling that it takes to be safe under any load.
    is_blind: bool = False
