"""A frequency is a lease: what the board had before is on disk until it has been put back."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.hal.board import Cluster
from joulepace.hal.sysfs import HardwareError
from joulepace.wire.errors import InputError
from joulepace.wire.files import load_record, save_record

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Original:
    """The settings of each cluster, by its lowest CPU, before we first wrote to it."""

    boot_id: str | None
    clusters: dict[str, dict[str, str]]


def _key(cluster: Cluster) -> str:
    return f"cpu{cluster.cpus[0]}"


class Lease:
    def __init__(self, clusters: Sequence[Cluster], path: Path, boot_id: str | None) -> None:
        # Whether every cluster has obeyed.
        self.held = False
        self.problems: list[str] = []
        self._clusters = {_key(cluster): cluster for cluster in clusters}
        self._path = path
        self._boot_id = boot_id
        self._owed: dict[str, dict[str, str]] = {}

    @property
    def owes(self) -> bool:
        """Whether some cluster may still be at a setting of ours."""
        return bool(self._owed)

    def recover(self) -> None:
        """Put back what an agent that was killed has left behind."""
        if not self._path.exists():
            return
        try:
            original = load_record(self._path, Original, FORMAT)
        except InputError as error:
            # Going on would save our own leftovers as the user's settings.
            raise InputError(
                f"{error}. It holds this board's original settings: "
                "failing that, reboot or set the governors by hand, and delete it"
            ) from None
        if original.boot_id != self._boot_id:
            # The reboot has reset the board, perhaps to settings that the user changed since.
            self._path.unlink()
            return
        log.warning("the last agent did not end cleanly; restoring the original settings")
        self._owed = original.clusters
        self.release()

    def hold(self, freqs_khz: Sequence[int]) -> None:
        """Set one frequency for each cluster. Failures go to `problems`."""
        problems = self._save_originals()
        for (key, cluster), freq_khz in zip(self._clusters.items(), freqs_khz, strict=True):
            try:
                if key in self._owed:
                    cluster.set_khz(freq_khz)
            except HardwareError as error:
                problems.append(str(error))
                # Half taken over, it would stay at whatever speed it happened to have.
                with contextlib.suppress(HardwareError):
                    cluster.restore(self._owed[key])
        self.held = not problems
        self._note(problems)

    def release(self) -> None:
        """Put the original settings back. What fails stays owed, for the next call or start."""
        self.held = False
        problems = []
        still_owed = {}
        for key, saved in self._owed.items():
            try:
                if key not in self._clusters:
                    raise HardwareError("it is offline; bring it online and restart the agent")
                self._clusters[key].restore(saved)
            except HardwareError as error:
                problems.append(f"the cluster of {key} is not restored: {error}")
                still_owed[key] = saved
        if still_owed != self._owed:
            self._owed = still_owed
            problems += self._store(still_owed)
        self._note(problems)

    def _save_originals(self) -> list[str]:
        problems = []
        owed = dict(self._owed)
        for key, cluster in self._clusters.items():
            try:
                if key not in owed:
                    owed[key] = cluster.save()
            except HardwareError as error:
                problems.append(str(error))
        if owed != self._owed:
            if failure := self._store(owed):
                return problems + failure
            self._owed = owed
        return problems

    def _store(self, owed: dict[str, dict[str, str]]) -> list[str]:
        try:
            if owed:
                save_record(self._path, Original(self._boot_id, owed), FORMAT)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            return [f"cannot write {self._path}: {error.strerror}; no frequency is set without it"]
        return []

    def _note(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self.problems:
                log.error("%s", problem)
        self.problems = problems
