"""Works out which of a node's runnable tasks are the service's, and how many it can show."""

import math
from collections import deque

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import Observation

# Tasks count as background if they were there at every look in this many samples.
BACKGROUND_SAMPLES = 3
# A count is steady if its standard deviation is below this share of its mean.
STEADY_SHARE = 0.2
# A node's workers are all taken if its mean count is this share of its highest.
SATURATED_SHARE = 0.8
# Its requests then wait out of sight if there are this many times as many as it has tasks.
HIDDEN_QUEUE_FACTOR = 2.0
# A mean count below this says nothing.
MIN_TASKS = 0.01
# A limit on workers or cores is forgotten if so many samples have not shown it, as it may be gone.
LIMIT_MEMORY_SAMPLES = 1000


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
        # These count the samples since each of the two limits last showed.
        self._max_tasks_age = self._max_cores_age = 0
        self._least: deque[float] = deque(maxlen=BACKGROUND_SAMPLES)

    def usable_cores(self, node: NodeView) -> float:
        """Return how many cores serve its tasks, which a quota or an affinity may limit."""
        return min(node.cores, self._max_cores)

    def own_tasks(self, node: NodeView) -> float:
        """Return the service's mean number of tasks, or of busy cores if there is no count."""
        if node.run_queue is None:
            return (node.utilisation or 0.0) * node.cores
        return max(node.run_queue.mean - self.background_tasks, MIN_TASKS)

    def observe(self, node: NodeView, requests: float) -> None:
        """Take a sample, in which the node had about so many `requests` open on average."""
        counts = node.run_queue
        if counts is None:
            return
        self._least.append(counts.least)
        # A request is at most one task, so whatever goes beyond them is other work.
        others = max(counts.mean - requests, node.niced_cores)
        if node.shared_floor_khz is not None:
            # The requests of other services are a real queue, which the rule must answer.
            others = node.niced_cores
        background = self.background_tasks = round(min(*self._least, others))
        mean = counts.mean - background
        variance = max(counts.mean_square - counts.mean**2, 0.0)
        self.tasks_met = max(mean + variance / mean, 1.0) if mean > MIN_TASKS else 1.0
        # What goes beyond a steady count now and then is a stray task, and no further worker.
        most = mean if math.sqrt(variance) < STEADY_SHARE * mean else counts.most - background
        self._track_max_tasks(mean, round(most), requests)
        # Niced tasks are counted though their time is not, so they would pass for a queue.
        self._track_max_cores(node, counts.mean - max(background, node.niced_cores))

    def _track_max_tasks(self, mean: float, most: int, requests: float) -> None:
        self._max_tasks_age += 1
        if mean >= SATURATED_SHARE * most > 0 and requests > HIDDEN_QUEUE_FACTOR * most:
            self.max_tasks, self._max_tasks_age = most, 0
        elif self._max_tasks_age > LIMIT_MEMORY_SAMPLES or mean > (self.max_tasks or 0) + 0.5:
            self.max_tasks = None

    def _track_max_cores(self, node: NodeView, tasks: float) -> None:
        if node.utilisation is None:
            return
        self._max_cores_age += 1
        busy_cores = max(node.utilisation * node.cores, 1.0)
        # Niced work that fills the other cores may have any number of tasks waiting for them.
        has_idle_cores = node.utilisation + node.niced_cores / node.cores < SATURATED_SHARE
        if has_idle_cores and tasks > HIDDEN_QUEUE_FACTOR * busy_cores + 1:
            self._max_cores, self._max_cores_age = busy_cores, 0
        elif self._max_cores_age > LIMIT_MEMORY_SAMPLES:
            self._max_cores = math.inf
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
        requests = max(requests, sample.in_flight)
        self.by_node = {node.name: self.by_node.get(node.name) or NodeQueue() for node in nodes}
        # A balancer may favour some nodes, so requests are shared in proportion to tasks.
        tasks = [self.by_node[node.name].own_tasks(node) for node in nodes]
        requests_per_task = requests / (sum(tasks) or 1)
        for node, own_tasks in zip(nodes, tasks, strict=True):
            self.by_node[node.name].observe(node, requests_per_task * own_tasks)
