"""Finds the highest frequency that a service's nodes can really hold."""

from collections import deque
from collections.abc import Sequence

from joulepace.controller.governor.interval import NodeView

# There is a ceiling if, in this many of the latest samples, the highest clock of them all is below
# this share of what was asked.
SHORT_SAMPLES = 4
SHORT_SHARE = 0.93
# A rule's clock changes all the time, so it takes more samples to see its highest.
PINNED_WINDOW = 4
RULE_WINDOW = 20
# Under a rule, the clock that a report shows is a fair sample only on a node that is this busy.
BUSY_UTILISATION = 0.6
# A ceiling rises by this share in each sample that does not confirm it, as boards cool down.
RECOVERY_SHARE = 0.0001


class Ceiling:
    """Tracks a limit by heat or by turbo, which lies below the listed top frequency.

    It only informs plans. The top is still asked for when it is needed, so a ceiling that has
    lifted is seen.
    """

    def __init__(self, top_khz: int) -> None:
        self.khz: float = top_khz
        self._top_khz = top_khz
        # Each entry has what the fastest node was asked for, and the highest clock that it showed.
        self._recent: deque[tuple[int, int]] = deque(maxlen=RULE_WINDOW)

    def observe(self, nodes: Sequence[NodeView], pinned_khz: int) -> None:
        """Take a sample, in which the nodes without a rule were asked for `pinned_khz`."""
        self.khz = min(self.khz * (1 + RECOVERY_SHARE), self._top_khz)
        pairs = []
        for node in nodes:
            if not (node.leased and node.freq_khz):
                continue
            if node.run_queue is None:
                pairs.append((pinned_khz, node.freq_khz))
            elif node.cap_khz:
                pairs.append((self._top_khz, node.cap_khz))
            elif node.clock_khz and (node.utilisation or 0.0) > BUSY_UTILISATION:
                pairs.append((node.freq_khz, node.clock_khz))
        if not pairs:
            return
        asked_khz, shown_khz = map(max, zip(*pairs, strict=True))
        self._recent.append((asked_khz, shown_khz))
        self.khz = min(max(self.khz, shown_khz), self._top_khz)
        window = RULE_WINDOW if any(node.run_queue for node in nodes) else PINNED_WINDOW
        recent = list(self._recent)[-window:]
        highest_khz = max(shown for _, shown in recent)
        short = [asked for asked, _ in recent if highest_khz < SHORT_SHARE * asked]
        if len(recent) == window and len(short) >= SHORT_SAMPLES:
            self.khz = highest_khz
