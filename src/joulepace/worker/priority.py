"""Sets the priority of a thread of a worker. An agent uses it too, so it imports little."""

import os

IDLE_NICE = 19


def make_idle(thread_id: int = 0) -> None:
    """Let a thread, by default this one, run only on a CPU that has nothing else to do."""
    # The kernel counts time as niced by this value alone, whatever the policy.
    os.setpriority(os.PRIO_PROCESS, thread_id, IDLE_NICE)
    os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))


def make_normal(thread_id: int) -> None:
    """Give a thread the caller's nice value. Without CAP_SYS_NICE, that may not be allowed."""
    os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, 0))
    os.sched_setscheduler(thread_id, os.SCHED_OTHER, os.sched_param(0))
