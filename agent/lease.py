"""Sets a board's frequencies in a way that can always be undone."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from joulepace.agent.rule_follower import RuleFollower, RuleSummary
from joulepace.agent.saved_settings import SavedSettings, SettingsByCluster
from joulepace.hal.board import Cluster, Handover, round_up
from joulepace.hal.sysfs import HardwareError
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

log = logging.getLogger(__name__)

# The list of problems is cut short, since a server has a cluster for every CPU and they fail alike.
MAX_PROBLEMS = 4


class _Terms(NamedTuple):
    """What a lease was last told to hold, and until when."""

    freqs_khz: Sequence[int]
    rule: SpeedRule | None
    rule_freqs_khz: Sequence[int] | None
    deadline_s: float


class Lease:
    """The temporary control of a board's frequencies, under any `Ceiling` that it has.

    A board must get its own settings back however the agent ends. So a cluster's settings are
    saved on disk before its first write, and stay there until they have been restored.

        State     `held`  `needs_restore`  Meaning
        released  False   False            The board has its own settings.
        held      True    True             Every online cluster was set as ordered.
        partial   False   True             Some cluster could not be set, or not be restored.

    `hold` leads to held and `release` to released. Where they fail, `problems` says why, and the
    next call tries again. A lease has no clock: its owner releases it when the orders stop, and the
    watchdog does so for an owner that cannot.

    `on_renewal` is called by `hold` before any cluster is written. It may raise `HardwareError`,
    which is reported as a problem and does not stop the writes.

    With a `follower`, a lease can hand the clusters to a rule. The follower writes only from the
    end of `hold` until the next call, and for `silence_s` at most.
    """

    def __init__(
        self,
        clusters: Sequence[Cluster],
        saved: SavedSettings,
        on_renewal: Callable[[Timeouts], None] = lambda timeouts: None,
        follower: RuleFollower | None = None,
    ) -> None:
        self.held = False
        self.problems: list[str] = []
        self._clusters = {f"cpu{cluster.cpus[0]}": cluster for cluster in clusters}
        self._saved = saved
        self._on_renewal = on_renewal
        self._follower = follower
        self._pending_restore: SettingsByCluster = {}
        self._terms: _Terms | None = None
        self._watchdog_problems: list[str] = []

    @property
    def needs_restore(self) -> bool:
        """Whether some cluster may still be at a setting of ours."""
        return bool(self._pending_restore)

    def recover(self) -> SettingsByCluster:
        """Restore the settings that a killed agent has saved, and return those restored."""
        found = self._saved.load()
        self._pending_restore = found
        self._saved.check_owner()
        self.release()
        # The warning comes after the restore, since a log that nobody reads any more can block.
        if found:
            log.warning("the last agent did not end cleanly; restoring the original settings")
        # This takes over what is still pending, and clears away a record from before a reboot.
        with contextlib.suppress(HardwareError):
            self._store(self._pending_restore)
        return {key: found[key] for key in found if key not in self._pending_restore}

    def hold(
        self,
        freqs_khz: Sequence[int],
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
        rule: SpeedRule | None = None,
        rule_freqs_khz: Sequence[int] | None = None,
    ) -> None:
        """Set one frequency for each cluster, to be renewed within `timeouts.silence_s`.

        With a follower, `rule` takes the place of the frequencies.
        """
        # This comes before the watchdog's renewal, so that the follower always stops first.
        deadline_s = time.monotonic() + timeouts.silence_s
        self._terms = _Terms(freqs_khz, rule, rule_freqs_khz, deadline_s)
        self.renew_watchdog(timeouts)
        self._apply(self._terms)

    def renew_watchdog(self, timeouts: Timeouts) -> None:
        """Show the watchdog that the agent still runs. That does not lengthen the lease."""
        try:
            self._on_renewal(timeouts)
        except HardwareError as error:
            self._watchdog_problems = [str(error)]

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Let a `with` block move the clusters' ceiling, and then set what is held under that."""
        if self._terms and self._follower:
            self._follower.pause()
        yield
        if self._terms and time.monotonic() < self._terms.deadline_s:
            self._apply(self._terms)

    def _apply(self, terms: _Terms) -> None:
        freqs_khz, rule, rule_freqs_khz, deadline_s = terms
        online = {key: cluster for key, cluster in self._clusters.items() if cluster.is_online()}
        failures = self._save_settings(online)
        warnings = list(self._watchdog_problems)
        follower = self._follower if rule else None
        if follower:
            followed_khz = follower.pause()
        else:
            self._stop_follower()
            followed_khz = [0] * len(self._clusters)
        handovers: list[Handover | None] = [None] * len(self._clusters)
        ordered = zip(self._clusters.items(), freqs_khz, strict=True)
        for index, ((key, cluster), freq_khz) in enumerate(ordered):
            if key not in online or key not in self._pending_restore:
                continue
            try:
                # A cluster that follows a rule stays where the rule has put it.
                if not followed_khz[index]:
                    cluster.set_khz(freq_khz, functools.partial(self._save_more, key))
                if follower and rule:
                    handovers[index] = cluster.hand_over(
                        followed_khz[index] or round_up(cluster.freqs_khz, freq_khz),
                        follower.ceiling_khz(index, rule, rule_freqs_khz, freq_khz),
                        functools.partial(follower.residency, index),
                    )
            except HardwareError as error:
                failures.append(str(error))
                # Left half set, the cluster would stay at whatever speed it happened to have.
                with contextlib.suppress(HardwareError):
                    cluster.restore(self._pending_restore[key])
        if follower and rule:
            follower.resume(rule, rule_freqs_khz, handovers, deadline_s)
        self.held = bool(online) and not failures
        for cluster in online.values():
            warnings += map(str, cluster.warnings())
        self._set_problems([*failures, *warnings])

    def release(self) -> None:
        """Restore the saved settings. What fails stays pending, for the next call or start."""
        self._stop_follower()
        self.held = False
        self._terms = None
        still_pending, problems = self._restore(self._pending_restore)
        if still_pending != self._pending_restore:
            self._pending_restore = still_pending
            try:
                self._store(still_pending)
            except HardwareError as error:
                problems.append(str(error))
        self._set_problems(problems)

    def take_rule_summary(self) -> RuleSummary:
        """Return what a rule has seen and done since the last call. It is empty without one."""
        return self._follower.take_summary() if self._follower else RuleSummary()

    def restore_for_frozen_agent(self) -> None:
        """Restore the settings that another process has saved, but keep them, as it may resume."""
        pending = self._saved.load()
        if pending:
            _, problems = self._restore(pending)
            log.warning("the agent is frozen, so its watchdog has ended the lease")
            self._set_problems(problems)

    def _stop_follower(self) -> None:
        if self._follower:
            self._follower.stop()

    def _restore(self, pending: SettingsByCluster) -> tuple[SettingsByCluster, list[str]]:
        """Write settings back, and return those that could not be written, with the reasons."""
        problems = []
        still_pending = {}
        for key, settings in pending.items():
            try:
                if key not in self._clusters or not self._clusters[key].is_online():
                    raise HardwareError("it is offline, so bring it online")
                self._clusters[key].restore(settings)
            except HardwareError as error:
                problems.append(f"the cluster of {key} is not restored: {error}")
                still_pending[key] = settings
        return still_pending, problems

    def _save_settings(self, clusters: Mapping[str, Cluster]) -> list[str]:
        """Save the settings of the clusters that have none saved, and return the problems."""
        problems = []
        pending = dict(self._pending_restore)
        for key, cluster in clusters.items():
            try:
                if key not in pending:
                    pending[key] = cluster.save()
            except HardwareError as error:
                problems.append(str(error))
        try:
            if pending != self._pending_restore:
                self._store(pending)
        except HardwareError as error:
            problems.append(str(error))
        return problems

    def _save_more(self, key: str, settings: Mapping[str, str]) -> None:
        """Add settings that a cluster is about to change to those saved for it."""
        merged = {**self._pending_restore[key], **settings}
        if merged != self._pending_restore[key]:
            self._store({**self._pending_restore, key: merged})

    def _store(self, pending: SettingsByCluster) -> None:
        try:
            self._saved.store(pending)
        except OSError as error:
            raise HardwareError(
                f"cannot write {self._saved.path}: {error.strerror}; no frequency is set without it"
            ) from None
        self._pending_restore = pending

    def _set_problems(self, problems: list[str]) -> None:
        """Replace `problems`, and log those that are new."""
        problems = list(dict.fromkeys(problems))
        if len(problems) > MAX_PROBLEMS + 1:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more of the kind"]
        for problem in problems:
            if problem not in self.problems:
                log.error("%s", problem)
        self.problems = problems
