"""Which CPUs each worker runs on. A worker that stays on one kind of core keeps one speed."""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Affinity(NamedTuple):
    # None on a machine without cpufreq.
    kind: int | None
    # Empty: wherever the kernel likes.
    cpus: frozenset[int] = frozenset()

    def apply(self, pid: int) -> None:
        if self.cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, self.cpus)


def assign_affinities(
    workers: int, kinds: Sequence[Collection[int]], allowed: Collection[int], is_real: bool
) -> list[Affinity]:
    """`kinds` has the CPUs of each, the fastest first. They fill up in that order.

    The CPUs of a board that is not real say nothing about the `allowed` ones of this machine.
    """
    if is_real:
        kinds = [set(each) & set(allowed) for each in kinds]
    cores = [(kind, cpu) for kind, cpus in enumerate(kinds) for cpu in sorted(cpus)]
    taken = [cores[slot % len(cores)] for slot in range(workers)] if cores else []
    if is_real and workers == len(cores):
        return [Affinity(kind, frozenset([cpu])) for kind, cpu in taken]
    if is_real and sum(map(bool, kinds)) > 1:
        return [Affinity(kind, frozenset(kinds[kind])) for kind, _ in taken]
    has_own = workers == len(allowed)
    return [
        Affinity(taken[slot][0] if taken else None, frozenset(sorted(allowed)[slot:][:has_own]))
        for slot in range(workers)
    ]
