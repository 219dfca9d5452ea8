"""Runs the compiled loop that follows a `SpeedRule`, for a lease, and sums up what it does."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from joulepace.agent._rule_loop import RuleLoop
from joulepace.hal.board import Board, Handover, Residency, round_up
from joulepace.hal.cap_watch import ROUNDING_SHARE
from joulepace.hal.cpu_time import counts_reader, quick_count_path
from joulepace.wire.agent_messages import ClusterInfo
from joulepace.wire.speed_rule import RunQueue, SpeedRule

log = logging.getLogger(__name__)

# An ordinary file may be caught while it is being written, so the count gets a few tries.
_COUNT_TRIES = 3
_COUNT_WAIT_S = 0.01


class RuleSummary(NamedTuple):
    """A rule's part of a `Report`."""

    run_queue: RunQueue | None = None
    mean_khz: int | None = None
    cap_khz: int | None = None
    problems: Sequence[str] = ()


def rule_obstacle(board: Board, clusters: Sequence[ClusterInfo]) -> str | None:
    """Return why a board cannot follow a rule, or None if it can."""
    if not any(cluster.actions_khz for cluster in clusters):
        return "no cluster is steered"
    if not board.is_settable:
        return "this user may not set the frequency"
    for _ in range(_COUNT_TRIES):
        if board.runnable() is not None:
            return None
        time.sleep(_COUNT_WAIT_S)
    return "/proc/stat does not count the runnable tasks (procs_running)"


class RuleFollower:
    """Sets the frequencies by a rule, on a thread of its own, for as long as a `Lease` lets it.

    The thread starts with the first rule, and so after the watchdog has been forked. Without
    `has_thread`, the caller steps `loop` itself.
    """

    def __init__(
        self, board: Board, clusters: Sequence[ClusterInfo], root: Path, has_thread: bool = True
    ) -> None:
        self._clusters = clusters
        self._stat_path = root / "proc/stat"
        self.loop = RuleLoop(
            board.clusters,
            [cluster.actions_khz is not None for cluster in clusters],
            self._stat_path,
            quick_count_path(root),
            1 if counts_reader(self._stat_path) else 0,
            board.basis == "modelled",
        )
        self._has_thread = has_thread
        self._wake_writer: int | None = None
        self._is_following = False
        self._cap_khz: int | None = None
        self._problems: list[str] = []

    def ceiling_khz(
        self, index: int, rule: SpeedRule, allowed_khz: Sequence[int] | None, ordered_khz: int
    ) -> int:
        """Return the most that a cluster is set to. Unless it is steered, that is its order."""
        cluster = self._clusters[index]
        if cluster.actions_khz is None:
            return round_up(cluster.freqs_khz, ordered_khz)
        allowed_khz = sorted(allowed_khz or cluster.freqs_khz)
        return round_up(cluster.freqs_khz, round_up(allowed_khz, rule.ceiling_khz))

    def leave_out(self, descriptors: Sequence[int]) -> None:
        """Count none of the threads whose `stat` files these are, until the next call."""
        self.loop.leave_out(descriptors)

    def pause(self) -> list[int]:
        """Stop writing, and return the frequency that the rule has set for each cluster, or 0."""
        return self.loop.pause()

    def resume(
        self,
        rule: SpeedRule,
        allowed_khz: Sequence[int] | None,
        handovers: Sequence[Handover | None],
        deadline_s: float,
    ) -> None:
        """Follow `rule` from a pause until the monotonic time `deadline_s`."""
        self.loop.resume(rule, sorted(allowed_khz or ()), handovers, deadline_s)
        caps_khz = [
            handover.bounds_khz[1]
            for cluster, handover in zip(self._clusters, handovers, strict=True)
            if handover
            and cluster.actions_khz
            and handover.bounds_khz[1] < (1 - ROUNDING_SHARE) * handover.ceiling_khz
        ]
        self._cap_khz = max(caps_khz, default=None)
        if self._has_thread:
            if not self._is_following:
                # The report that answers the orders then has a count already.
                self.loop.step(time.monotonic())
            self._wake()
        self._is_following = True

    def stop(self) -> None:
        """Stop writing, and forget the rule."""
        if self._is_following:
            self.loop.reset()
        self._is_following = False

    def close(self) -> None:
        """End the thread."""
        self.loop.close()
        if self._wake_writer is not None:
            self._wake()
            os.close(self._wake_writer)
            self._wake_writer = None

    def residency(self, index: int) -> Residency:
        """Return what the rules have set for one cluster, and how busy it was at each frequency."""
        return Residency(self.loop.residency(index), is_busy_time=True)

    def take_summary(self) -> RuleSummary:
        """Return what the rule has seen and done since the last call."""
        if not self._is_following:
            return RuleSummary()
        queue, mean_khz, was_blind, failure = self.loop.take_summary()
        problems = []
        if was_blind:
            problems.append(
                f"cannot read procs_running in {self._stat_path}, so the rule's ceiling runs; "
                "check that this user may read that file"
            )
        if failure:
            path, error = failure
            problems.append(
                f"the rule cannot write to {path}: {os.strerror(error)}; run `joulepace doctor`"
            )
        for problem in problems:
            if problem not in self._problems:
                log.error("%s", problem)
        self._problems = problems
        return RuleSummary(
            RunQueue(*queue) if queue else None,
            None if math.isnan(mean_khz) else round(mean_khz),
            self._cap_khz,
            problems,
        )

    def _wake(self) -> None:
        if self._wake_writer is None:
            reader, self._wake_writer = os.pipe()
            os.set_blocking(self._wake_writer, False)
            threading.Thread(target=self._run, args=(reader,), daemon=True).start()
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._wake_writer, b"!")

    def _run(self, reader: int) -> None:
        self.loop.run(reader)
        os.close(reader)
