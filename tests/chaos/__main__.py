"""`make chaos`. It enters namespaces of its own, so that it can touch nothing else."""

import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from joulepace.common.errors import JoulepaceError

from chaos import plan
from chaos.invariants import ViolationError
from chaos.rack import Rack
from chaos.run import ChaosRun

# The shell is the first process there: it reaps orphans, and when it ends the kernel ends all.
_UNSHARE = "unshare --mount --net --pid --fork --mount-proc --kill-child"
_INIT = ("sh", "-c", '"$@"; exit $?', "sh")


@click.command()
@click.option("--faults", type=click.IntRange(1), default=500, show_default=True)
@click.option("--seed", type=int, help="Default: a random one.")
@click.option("--inside", is_flag=True, hidden=True)
def main(faults, seed, inside):
    """Inject random faults into real processes, and check that the invariants hold."""
    seed = random.randrange(10**6) if seed is None else seed
    if not inside:
        _restart_in_namespaces(faults, seed)
    if os.getppid() != 1 or os.getpid() != 2:
        raise click.UsageError("--inside is the suite's own")
    logs = Path(tempfile.mkdtemp(prefix="joulepace-chaos-"))
    print(f"{faults} faults from seed {seed}, with logs in {logs}", file=sys.stderr)
    try:
        rack = Rack(logs)
    except JoulepaceError as error:
        raise click.ClickException(str(error)) from None
    started_s = time.monotonic()
    with (logs / "faults.log").open("w") as fault_log:
        run = ChaosRun(rack, fault_log)
        try:
            run.play(plan.rounds(seed, faults))
        except ViolationError as error:
            run.log(f"BROKEN {error}")
            print(f"Active then: {', '.join(map(str, rack.faults)) or 'no fault'}")
            print(f"The logs are in {logs}. To replay: make chaos SEED={seed} FAULTS={faults}")
            _leave(1)
    _summarise(run, seed, time.monotonic() - started_s)
    shutil.rmtree(logs)
    _leave(0)


def _leave(status):
    """End at once. The interpreter's own end would free what the rack's threads still use."""
    sys.stdout.flush()
    os._exit(status)


def _restart_in_namespaces(faults, seed):
    """Replace this process with the same command, run with `--inside` in new namespaces."""
    command = _UNSHARE.split()
    if os.geteuid() != 0:
        command.append("--map-root-user")
    command += [*_INIT, sys.executable, "-P", "-m", "chaos"]
    command += [f"--faults={faults}", f"--seed={seed}", "--inside"]
    # The hosts' processes run in other folders, so they need absolute paths.
    paths = [str(Path(path).resolve()) for path in os.environ["PYTHONPATH"].split(os.pathsep)]
    os.execvpe(command[0], command, os.environ | {"PYTHONPATH": ":".join(paths)})


def _summarise(run, seed, seconds):
    cpu_s = sum(os.times()[:4])
    print(
        f"Every invariant held over {run.injected.total()} faults from seed {seed}, up to "
        f"{run.most_at_once} at once, in {seconds:.0f} s and {cpu_s:.0f} s of CPU."
    )
    print("  " + ", ".join(f"{kind} {count}" for kind, count in sorted(run.injected.items())))
    for invariant in run.invariants:
        for what, count in sorted(invariant.counts.items()):
            print(f"  {invariant.name}: {count} {what}")
        for what, longest_s in sorted(invariant.longest_s.items()):
            print(f"  {invariant.name}: at most {longest_s:.1f} s {what}")


main()
