"""Holds all of a board's clusters under a ceiling, in a way that can always be undone."""

import contextlib
import copy
import logging
from collections.abc import Sequence
from pathlib import Path

from joulepace.agent.saved_settings import SavedSettings, SettingsByCluster
from joulepace.agent.stored_limit import STRICTEST, LimitFile, StoredLimit
from joulepace.common.errors import InputError
from joulepace.hal.board import Cluster, ceiling_at
from joulepace.hal.sysfs import HardwareError

log = logging.getLogger(__name__)

FILE = "ceiling.json"


class Ceiling:
    """The ceiling of a power limit. It lies under any lease, and outlasts it and the agent.

    The user's own limits are saved before the first write, and stay on disk until `lift` has put
    them back. Where a call fails, `problems` says why, and the next call tries again.
    """

    def __init__(self, clusters: Sequence[Cluster], saved: SavedSettings) -> None:
        self.limit_file = LimitFile(saved.path.parent)
        self.problems: list[str] = []
        self._clusters = {f"cpu{cluster.cpus[0]}": cluster for cluster in clusters}
        self._saved = saved
        self._own: SettingsByCluster = {}
        self._stored: SettingsByCluster = {}

    @classmethod
    def of_machine(cls, clusters: Sequence[Cluster], root: Path, state_dir: Path) -> "Ceiling":
        """Return the ceiling of the real hardware under `root`."""
        return cls(clusters, SavedSettings.of_machine(root, state_dir, FILE))

    @property
    def needs_lifting(self) -> bool:
        """Whether some cluster may still be under a ceiling of ours."""
        return bool(self._own)

    def fresh_copy(self) -> tuple["Ceiling", list[Cluster]]:
        """Return a ceiling on copies of the clusters, and those, for a use that leaves no trace."""
        clusters = [copy.copy(cluster) for cluster in self._clusters.values()]
        return Ceiling(clusters, self._saved), clusters

    def freqs_khz(self, speed_share: float) -> list[int]:
        """Return each cluster's ceiling at that share."""
        return [ceiling_at(cluster.freqs_khz, speed_share) for cluster in self._clusters.values()]

    def is_set(self) -> bool:
        """Return whether any agent has a ceiling on this board, or has left one."""
        return bool(self._saved.load())

    def find_limit(self) -> tuple[LimitFile, StoredLimit] | None:
        """Return the standing limit with its file, which may be in another agent's state folder."""
        self._saved.load()
        for file in (self.limit_file, *map(LimitFile, self._saved.other_folders)):
            try:
                if limit := file.load():
                    return file, limit
            except InputError:
                return file, STRICTEST
        return None

    def recover(self) -> SettingsByCluster:
        """Set the standing limit's safe ceiling, or without one lift, and return what is lifted."""
        found = self.find_limit()
        self._own = self._stored = self._saved.load()
        self._saved.check_owner()
        if not found:
            return self.lift()
        self.set(found[1].safe_speed_share, heeds_user=False)
        return {}

    def take_over(self) -> None:
        """Move a limit from another state folder to ours, after `recover`."""
        found = self.find_limit()
        if found and found[0] is not self.limit_file:
            with contextlib.suppress(OSError):
                self.limit_file.store(found[1])
                self._saved.store(self._own)
                found[0].remove()

    def set(self, speed_share: float, heeds_user: bool = True) -> None:
        """Set the ceiling. If it `heeds_user`, a maximum that is not ours counts as the user's."""
        problems = []
        online = {key: cluster for key, cluster in self._clusters.items() if cluster.is_online()}
        for key, cluster in online.items():
            try:
                if heeds_user or key not in self._own:
                    self._own = {**self._own, key: cluster.own_limits()}
            except HardwareError as error:
                problems.append(str(error))
        # A full disk must not keep the board from its limit, so the ceiling is set all the same.
        problems += self._store()
        for key, cluster in online.items():
            try:
                if key in self._own:
                    cluster.set_ceiling(ceiling_at(cluster.freqs_khz, speed_share), self._own[key])
            except HardwareError as error:
                problems.append(f"the power limit's ceiling is not set: {error}")
        self._set_problems(problems)

    def lift(self) -> SettingsByCluster:
        """Put the user's own limits back, and return those. What fails stays for the next call."""
        problems = []
        lifted = {}
        for key, own in self._own.items():
            try:
                if key not in self._clusters or not self._clusters[key].is_online():
                    raise HardwareError("it is offline, so bring it online")
                self._clusters[key].set_ceiling(None, own)
                lifted[key] = own
            except HardwareError as error:
                problems.append(f"the ceiling of {key} is not lifted: {error}")
        self._own = {key: own for key, own in self._own.items() if key not in lifted}
        self._set_problems([*problems, *self._store()])
        return lifted

    def _store(self) -> list[str]:
        """Bring the saved limits up to date, and return the problem if that fails."""
        try:
            if self._own != self._stored:
                self._saved.store(self._own)
                self._stored = self._own
        except OSError as error:
            return [f"cannot write {self._saved.path}: {error.strerror}"]
        return []

    def _set_problems(self, problems: list[str]) -> None:
        # A server has a cluster for every CPU, and they fail alike.
        problems = problems[:2]
        for problem in problems:
            if problem not in self.problems:
                log.error("%s", problem)
        self.problems = problems
