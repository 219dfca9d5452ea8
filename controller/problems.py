"""Standing problems: each is logged once, and shown by `status` for as long as it lasts."""

import logging

from joulepace.common.schema import as_text

log = logging.getLogger(__name__)


class Problems:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._by_topic: dict[str, str] = {}

    def note(self, topic: str, problem: str | None) -> None:
        """None clears the topic."""
        if problem is None:
            self._by_topic.pop(topic, None)
        elif problem != self._by_topic.get(topic):
            self._by_topic[topic] = problem
            log.warning("%s: %s", self._owner, problem)

    def listed(self) -> tuple[str, ...]:
        return tuple(as_text(each) for each in self._by_topic.values())
