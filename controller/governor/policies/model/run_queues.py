"""Works out which of a node's runnable tasks are the service's, and how many it can show."""

import math
from collections import deque

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import Observation

# Tasks count as background if they were there at every look in this many samples.
BACKGROUND_SAMPLES = 3
# A node's workers are all taken if its mean count is this share of its highest.
SATURATED_SHARE = 0.8
# Its requests then wait out of sight if there are this many times as many as it has tasks.
HIDDEN_QUEUE_FACTOR = 2.0


class NodeQueue:
    """What the counts of one node's runnable tasks have shown.

    The kernel counts every task, so other work looks like a queue. And requests that wait for one
    of a fixed number of workers are no tasks, so a real queue may not show at all.
    """

    def __init__(self) -> None:
        # So many tasks are not the service's.
        self.background_tasks = 0
        # The service never has more tasks than this, if that has been seen to hold it back.
        self.max_tasks: int | None = None
        # This is how many of the service's tasks a request found there, with itself.
        self.tasks_met = 1.0
        # The service cannot keep more cores busy than this, if that has been seen to hold it back.
        self._max_cores = math.inf
        self._least: deque[float] = deque(maxlen=BACKGROUND_SAMPLES)

    def usable_cores(self, node: NodeView) -> float:
        """Return how many cores serve its tasks, which a quota or an affinity may limit."""
        return min(node.cores, self._max_cores)

    def observe(self, node: NodeView, requests: float) -> None:
        """Take a sample, in which the node had about so many `requests` open on average."""
        counts = node.run_queue
        if counts is None:
            return
        self._least.append(counts.least)
        # A request is at most one task, so whatever goes beyond them is other work.
        others = max(counts.mean - requests, node.niced_cores)
        background = self.background_tasks = round(min(*self._least, others))
        mean = counts.mean - background
        variance = max(counts.mean_square - counts.mean**2, 0.0)
        self.tasks_met = max(mean + variance / mean, 1.0) if mean > 0.01 else 1.0
        most = round(counts.most - background)
        if self.max_tasks is not None and mean > self.max_tasks + 0.5:
            self.max_tasks = None
        if mean >= SATURATED_SHARE * most > 0 and requests > HIDDEN_QUEUE_FACTOR * most:
            self.max_tasks = most
        if node.utilisation is not None:
            busy_cores = max(node.utilisation * node.cores, 1.0)
            if mean > HIDDEN_QUEUE_FACTOR * busy_cores + 1 and node.utilisation < SATURATED_SHARE:
                self._max_cores = busy_cores
            else:
                self._max_cores = max(self._max_cores, busy_cores)


class RunQueues:
    """Keeps a `NodeQueue` for each of a service's nodes."""

    def __init__(self) -> None:
        self.by_node: dict[str, NodeQueue] = {}

    def observe(self, observation: Observation) -> None:
        """Take a sample of the serving nodes, and forget any others."""
        sample, nodes = observation.sample, observation.nodes
        # By Little's law, this is the mean number of open requests, of those that have ended.
        requests = sample.traffic.answered_total_ms / 1000 / observation.span_s
        requests_per_node = max(requests, sample.in_flight) / max(len(nodes), 1)
        self.by_node = {node.name: self.by_node.get(node.name) or NodeQueue() for node in nodes}
        for node in nodes:
            self.by_node[node.name].observe(node, requests_per_node)
