"""A frequency is a lease: what the board had before is on disk until it has been put back."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence

from joulepace.agent.saved_settings import SavedSettings, Settings
from joulepace.hal.board import Cluster
from joulepace.hal.sysfs import HardwareError

log = logging.getLogger(__name__)

# A server has a cluster for every CPU, and they tend to fail alike.
MAX_PROBLEMS = 4


class Lease:
    def __init__(
        self,
        clusters: Sequence[Cluster],
        originals: SavedSettings,
        on_renewal: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_renewal` comes before any write, and may raise `HardwareError` as a warning."""
        # Whether every cluster that is online has obeyed.
        self.held = False
        self.problems: list[str] = []
        self._clusters = {f"cpu{cluster.cpus[0]}": cluster for cluster in clusters}
        self._originals = originals
        self._on_renewal = on_renewal
        self._owed: Settings = {}

    @property
    def owes(self) -> bool:
        """Whether some cluster may still be at a setting of ours."""
        return bool(self._owed)

    def recover(self) -> Settings:
        """Put back what an agent that was killed has left behind, and return what was put back."""
        self._owed = found = self._originals.load()
        self._originals.check_owner()
        self.release()
        # Afterwards, since a log that nobody reads any more can block.
        if found:
            log.warning("the last agent did not end cleanly; restoring the original settings")
        # This takes over what is still owed, and clears away a record from before a reboot.
        with contextlib.suppress(HardwareError):
            self._store(self._owed)
        return {key: saved for key, saved in found.items() if key not in self._owed}

    def hold(self, freqs_khz: Sequence[int]) -> None:
        """Set one frequency for each cluster. Failures go to `problems`."""
        online = {key: cluster for key, cluster in self._clusters.items() if cluster.is_online()}
        failures, hindrances = self._save_originals(online), []
        try:
            self._on_renewal()
        except HardwareError as error:
            hindrances.append(str(error))
        for (key, cluster), freq_khz in zip(self._clusters.items(), freqs_khz, strict=True):
            try:
                if key in online and key in self._owed:
                    cluster.set_khz(freq_khz, functools.partial(self._amend, key))
            except HardwareError as error:
                failures.append(str(error))
                # Half taken over, it would stay at whatever speed it happened to have.
                with contextlib.suppress(HardwareError):
                    cluster.restore(self._owed[key])
        self.held = bool(online) and not failures
        hindrances += [str(each) for cluster in online.values() for each in cluster.hindrances()]
        self._note([*failures, *hindrances])

    def release(self) -> None:
        """Put the original settings back. What fails stays owed, for the next call or start."""
        self.held = False
        still_owed, problems = self._restore(self._owed)
        if still_owed != self._owed:
            self._owed = still_owed
            try:
                self._store(still_owed)
            except HardwareError as error:
                problems.append(str(error))
        self._note(problems)

    def stand_in(self) -> None:
        """Put back what a frozen agent owes. The record stays, since that agent may go on."""
        if owed := self._originals.load():
            _, problems = self._restore(owed)
            log.warning("the agent is frozen, so its watchdog has ended the lease")
            self._note(problems)

    def _restore(self, owed: Settings) -> tuple[Settings, list[str]]:
        """Returns what is still owed, and why."""
        problems = []
        still_owed = {}
        for key, saved in owed.items():
            try:
                if key not in self._clusters or not self._clusters[key].is_online():
                    raise HardwareError("it is offline, so bring it online")
                self._clusters[key].restore(saved)
            except HardwareError as error:
                problems.append(f"the cluster of {key} is not restored: {error}")
                still_owed[key] = saved
        return still_owed, problems

    def _save_originals(self, clusters: Mapping[str, Cluster]) -> list[str]:
        problems = []
        owed = dict(self._owed)
        for key, cluster in clusters.items():
            try:
                if key not in owed:
                    owed[key] = cluster.save()
            except HardwareError as error:
                problems.append(str(error))
        try:
            if owed != self._owed:
                self._store(owed)
        except HardwareError as error:
            problems.append(str(error))
        return problems

    def _amend(self, key: str, settings: Mapping[str, str]) -> None:
        if (saved := {**self._owed[key], **settings}) != self._owed[key]:
            self._store({**self._owed, key: saved})

    def _store(self, owed: Settings) -> None:
        try:
            self._originals.store(owed)
        except OSError as error:
            raise HardwareError(
                f"cannot write {self._originals.path}: {error.strerror}; "
                "no frequency is set without it"
            ) from None
        self._owed = owed

    def _note(self, problems: list[str]) -> None:
        problems = list(dict.fromkeys(problems))
        if len(problems) > MAX_PROBLEMS + 1:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more of the kind"]
        for problem in problems:
            if problem not in self.problems:
                log.error("%s", problem)
        self.problems = problems
