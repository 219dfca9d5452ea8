"""Chooses the CPUs that each worker runs on, since a worker on one kind of core keeps one speed."""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Affinity(NamedTuple):
    """The CPUs that one worker may run on, and the kind of core that they are."""

    # An index into the node's kinds of core, or None on a machine without cpufreq.
    kind: int | None
    # If this is empty, the kernel places the worker where it likes.
    cpus: frozenset[int] = frozenset()

    def apply(self, pid: int) -> None:
        """Pin a process to these CPUs, if the kernel allows it."""
        if self.cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, self.cpus)


def assign_affinities(
    workers: int, kinds: Sequence[Collection[int]], allowed: Collection[int], is_real: bool
) -> list[Affinity]:
    """Spread workers over the cores, filling the fastest kind first.

    `kinds` has the CPUs of each kind of core, the fastest first. `allowed` has the CPUs that this
    process may use. The CPU numbers of a board that is not real say nothing about those.
    """
    if is_real:
        kinds = [set(cpus) & set(allowed) for cpus in kinds]
    cores = [(kind, cpu) for kind, cpus in enumerate(kinds) for cpu in sorted(cpus)]
    taken = [cores[slot % len(cores)] for slot in range(workers)] if cores else []
    if is_real and workers == len(cores):
        return [Affinity(kind, frozenset([cpu])) for kind, cpu in taken]
    usable_kinds = [cpus for cpus in kinds if cpus]
    if is_real and len(usable_kinds) > 1:
        return [Affinity(kind, frozenset(kinds[kind])) for kind, _ in taken]
    slot_kinds = [kind for kind, _ in taken] if taken else [None] * workers
    if workers == len(allowed):
        pairs = zip(slot_kinds, sorted(allowed), strict=True)
        return [Affinity(kind, frozenset([cpu])) for kind, cpu in pairs]
    return [Affinity(kind) for kind in slot_kinds]
