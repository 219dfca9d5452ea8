from collections.abc import Sequence

from joulepace.sim.service.workloads import Workload

CORES: int
GOVERNORS: tuple[str, ...]

class Engine:
    def __init__(
        self,
        workload: Workload,
        sizes: Sequence[float],
        freqs_khz: Sequence[int],
        idle_w: Sequence[float],
        core_w: Sequence[float],
        nodes: int,
        max_users: int,
        governor: str | None,
        seed: int,
    ) -> None: ...
    def set_users(self, users: int) -> None: ...
    def set_rate(self, rate_rps: float) -> None: ...
    def set_node(
        self, index: int, asked: int, cap: int, slowness: float, serving: bool
    ) -> None: ...
    def run(self, until_s: float) -> None: ...
    def take_traffic(self) -> tuple[int, int, int, dict[int, int]]: ...
    def take_node(self, index: int) -> tuple[float, float, int, int, int]: ...
    def snapshot(self) -> bytes: ...
    def restore(self, snapshot: bytes) -> None: ...
