"""Makes idle workers yield to services that the kernel schedules in another group.

`SCHED_IDLE` ranks a task only among those of its own group. Groups share the CPUs by their weights,
whatever runs in them. So what is needed depends on where the agent is:

    The agent's group is                        The workers get
    the top one, with autogroups                nice 19 on the autogroup of their own session
    the services' own, or one above it          nothing more
    beside the services', and idle already      nothing more
    beside the services'                        an idle cgroup of their own beside those

The agent's own cgroup is never made idle, since the agent must act fastest under a heavy load.
"""

import contextlib
import os
import pwd
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from joulepace.agent.worker_tasks import PROC, as_owner
from joulepace.hal import cgroups, sysfs
from joulepace.hal.sysfs import HardwareError
from joulepace.worker.priority import IDLE_NICE

NAME = "joulepace-idle"
# A service whose cgroup is not named is taken to be one of systemd's.
USUAL_SERVICE = "system.slice/any.service"


class IdleGroup:
    """Puts workers in a group that yields to the services, and back. `problem` says if it fails."""

    def __init__(self, root: Path, user: pwd.struct_passwd | None, may_write: bool) -> None:
        """Cgroups are changed only if it `may_write`."""
        self.problem: str | None = None
        self._root = root
        self._user = user
        self._may_write = may_write
        self._home = root
        self._folder: Path | None = None
        self._uses_autogroups = False
        self._made: set[Path] = set()

    def prepare(self, services: Sequence[str]) -> None:
        """Find out what makes a worker yield to these cgroups, and make a cgroup if need be."""
        tree, own = cgroups.own_cpu_cgroup(self._root)
        ours = cgroups.scheduling_group(tree, own)
        paths = [PurePosixPath(service.strip("/")) for service in services or [USUAL_SERVICE]]
        theirs = [cgroups.scheduling_group(tree, path) for path in paths]
        common = PurePosixPath(os.path.commonpath([ours, *theirs]))
        self._home, self._folder, self.problem = tree / own, None, None
        self._uses_autogroups = not ours.parts and (
            sysfs.read_int(PROC / "sys/kernel/sched_autogroup_enabled") == 1
        )
        if ours == common or cgroups.is_idle(tree / common / ours.parts[len(common.parts)]):
            return
        folder = tree / common / NAME
        # A process may be moved only by one who may write here, above both of its cgroups.
        if self._may_write and sysfs.may(tree / common / "cgroup.procs", os.W_OK):
            with contextlib.suppress(OSError):
                folder.mkdir(exist_ok=True)
                self._made.add(folder)
                cgroups.make_idle(folder)
                self._folder = folder
                return
        self.problem = (
            f"its workers compete with the service, since the cgroup /{ours} has a share of the "
            f"CPUs of its own; let the agent make cgroups in {tree / common}, or run it without "
            "CPU settings in the service's slice"
        )

    def add(self, leader: int, pids: Sequence[int]) -> bool:
        """Make a worker's session yield. Return False if the kernel asks to try again soon."""
        if self._folder:
            self._move(pids, self._folder)
        return self._set_autogroup_nice(leader, IDLE_NICE)

    def remove(self, leader: int, pids: Sequence[int]) -> bool:
        """Undo `add`. Return False if the kernel asks to try again soon."""
        if self._made:
            self._move(pids, self._home)
        return self._set_autogroup_nice(leader, 0)

    def close(self) -> None:
        """Remove the cgroups that it has made, unless another agent's workers are in them."""
        while self._made:
            with contextlib.suppress(OSError):
                self._made.pop().rmdir()

    def _move(self, pids: Sequence[int], folder: Path) -> None:
        for pid in pids:
            try:
                sysfs.write(folder / "cgroup.procs", pid)
            except HardwareError as error:
                if (PROC / str(pid)).exists():
                    self.problem = f"its workers may compete with the service: {error}"

    def _set_autogroup_nice(self, leader: int, nice: int) -> bool:
        try:
            if self._uses_autogroups:
                with as_owner(self._user), (PROC / f"{leader}/autogroup").open("r+b", 0) as file:
                    file.write(b"%d" % nice)
        except BlockingIOError:
            # Without CAP_SYS_ADMIN, the whole machine may make ten such changes a second.
            return False
        except (ProcessLookupError, FileNotFoundError):
            pass
        except OSError as error:
            self.problem = (
                f"its workers compete with the service, since it cannot lower their autogroups: "
                f"{error.strerror}; set the sysctl kernel.sched_autogroup_enabled to 0"
            )
        return True
