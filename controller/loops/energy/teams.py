"""Where a pool's workers are, as a steward needs to know it."""

from collections.abc import Collection, Hashable

from joulepace.agent.companion import NAME
from joulepace.controller.loops.crews.base import Crew
from joulepace.wire.hardware import Place


class LocalTeam:
    def __init__(self, crew: Crew | None, workers: int) -> None:
        self._crew, self._workers = crew, workers

    def places(self) -> dict[Hashable, Place]:
        return {slot: (NAME, slot) for slot in range(self._workers)}

    def rest(self, workers: Collection[Hashable]) -> None:
        if self._crew:
            self._crew.rest(workers)


class LentTeam:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def places(self) -> dict[Hashable, Place]:
        return {member.label: member.label for member in self._crew.members.values()}

    def rest(self, workers: Collection[Hashable]) -> None:
        self._crew.rest(workers)
