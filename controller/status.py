"""Gathers the controller's state for `joulepace status`, the page and the metrics."""

from collections.abc import Mapping, Sequence

from joulepace.controller.fleet import Fleet
from joulepace.controller.jobs import JobQueue
from joulepace.controller.problems import Problems
from joulepace.controller.service import Service
from joulepace.controller.store.energy_ledger import EnergyLedger
from joulepace.controller.web.snapshot import Snapshot
from joulepace.wire.status import Status


class StatusReporter:
    """This object describes the controller at the present moment. Only the main thread uses it."""

    def __init__(
        self,
        fleet: Fleet,
        ledger: EnergyLedger,
        services: Sequence[Service],
        jobs: JobQueue,
        problems: Problems,
        dropped_messages: Mapping[str, int],
    ) -> None:
        """Take the parts to describe. `dropped_messages` is the listener's count, by reason."""
        self._fleet = fleet
        self._ledger = ledger
        self._services = services
        self._jobs = jobs
        self._problems = problems
        self._dropped_messages = dropped_messages
        self._service_name_by_node = {
            node.name: service.name for service in services for node in service.nodes
        }

    def status(self) -> Status:
        """Return the answer to a `StatusQuery`."""
        return Status(
            nodes=tuple(
                node.status(self._service_name_by_node.get(name), self._ledger)
                for name, node in sorted(self._fleet.nodes.items())
            ),
            services=tuple(service.status() for service in self._services),
            dropped_messages=dict(self._dropped_messages),
            problems=self._problems.listed(),
            runs=self._jobs.statuses(),
        )

    def snapshot(self, unix_s: float) -> Snapshot:
        """Return the status, with the details that only the page and the metrics show."""
        details = {service.name: service.detail() for service in self._services}
        return Snapshot(unix_s, self.status(), details, self._ledger.saved_totals_j())
