"""Types of the compiled loop that follows a rule, which `_rule_loop.pyx` documents."""

from collections.abc import Sequence
from pathlib import Path

from joulepace.hal.board import Cluster, Handover
from joulepace.wire.speed_rule import SpeedRule

class RuleLoop:
    def __init__(
        self,
        clusters: Sequence[Cluster],
        steered: Sequence[bool],
        stat_path: Path,
        loadavg_path: Path | None,
        own_tasks: int,
        counts_work: bool,
    ) -> None: ...
    def pause(self) -> list[int]: ...
    def reset(self) -> None: ...
    def resume(
        self,
        rule: SpeedRule,
        allowed_khz: Sequence[int],
        handovers: Sequence[Handover | None],
        deadline_s: float,
    ) -> None: ...
    def leave_out(self, descriptors: Sequence[int]) -> None: ...
    def step(self, now_s: float) -> None: ...
    def run(self, wake_fd: int) -> None: ...
    def close(self) -> None: ...
    def take_summary(
        self,
    ) -> tuple[tuple[float, float, float, float] | None, float, bool, tuple[str, int] | None]: ...
    def residency(self, index: int) -> dict[int, tuple[float, float]]: ...
