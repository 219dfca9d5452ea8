"""Where a pool's workers are, as a steward needs to know it."""

from collections.abc import Collection, Hashable

from joulepace.agent.local import NODE_NAME
from joulepace.pool.backends.base import Backend
from joulepace.wire.node_info import WorkerSlot


class LocalTeam:
    def __init__(self, crew: Backend | None, workers: int) -> None:
        self._crew, self._workers = crew, workers

    def places(self) -> dict[Hashable, WorkerSlot]:
        return {slot: (NODE_NAME, slot) for slot in range(self._workers)}

    def rest(self, workers: Collection[Hashable]) -> None:
        if self._crew:
            self._crew.rest(workers)


class LentTeam:
    def __init__(self, crew: Backend) -> None:
        self._crew = crew

    def places(self) -> dict[Hashable, WorkerSlot]:
        return {member.label: member.label for member in self._crew.members.values()}

    def rest(self, workers: Collection[Hashable]) -> None:
        self._crew.rest(workers)
