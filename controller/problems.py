"""A standing problem is logged once, and shown by `status` for as long as it lasts."""

import logging

from joulepace.common.schema import as_text

log = logging.getLogger(__name__)


class Problems:
    """These are the standing problems of the controller or a service, at most one on each topic."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._by_topic: dict[str, str] = {}

    def set(self, topic: str, problem: str | None) -> None:
        """Set the problem on a topic, and log it if it is new. None clears the topic."""
        if problem is None:
            self.clear(topic)
        elif problem != self._by_topic.get(topic):
            self._by_topic[topic] = problem
            log.warning("%s: %s", self._owner, problem)

    def clear(self, topic: str) -> None:
        """Forget the problem on a topic, if there is one."""
        self._by_topic.pop(topic, None)

    def listed(self) -> tuple[str, ...]:
        """Return the problems, in a form that fits a message."""
        return tuple(as_text(problem) for problem in self._by_topic.values())
