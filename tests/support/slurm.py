"""Runs Debian's Slurm for a test, on the loopback of a network namespace of its own."""

import getpass
import os
import socket
import subprocess
import tempfile

from support.network import Network
from support.processes import eventually, program_or_skip

# It authenticates nobody, and so must be out of everyone's reach. It uses no cgroups either.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
StateSaveLocation={folder}
SlurmdSpoolDir={spool}
TmpFS={spool}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node Default=YES MaxTime=3
"""


class Slurm:
    """A cluster of one node with four CPUs. The launcher ends its daemons."""

    def __init__(self, launcher):
        daemons = [program_or_skip(name) for name in ("slurmctld", "slurmd")]
        self._network = Network()
        self._folder = launcher.folder
        # Sockets go here, and their paths must be short.
        self._spool = tempfile.TemporaryDirectory()
        path = launcher.folder / "slurm.conf"
        host = socket.gethostname().partition(".")[0]
        path.write_text(
            CONFIGURATION.format(
                host=host, user=getpass.getuser(), folder=launcher.folder, spool=self._spool.name
            )
        )
        # Or slurmd would look for the machine's own cgroups as it starts.
        cgroups = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={launcher.folder}\n"
        (launcher.folder / "cgroup.conf").write_text(cgroups)
        self._env = {"SLURM_CONF": str(path)}
        for daemon, flags in zip(daemons, (["-i"], ["-N", "node"]), strict=True):
            launcher.spawn(*self._network.on("hub"), daemon, "-D", *flags, **self._env)

    def wait_until_idle(self):
        eventually(lambda: self.run("sinfo", "--noheader", "--format=%t").stdout == "idle\n", 30)

    def run(self, program, *words, **env):
        """Run one of Slurm's commands to its end."""
        command = [*self._network.on("hub"), program_or_skip(program, "slurm-client"), *words]
        return subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            cwd=self._folder,
            env={**os.environ, **self._env, **env},
            timeout=150,
        )

    def close(self):
        self.run("scancel", "--full", "--signal=KILL", "--partition=all")
        self._network.close()
        self._spool.cleanup()
