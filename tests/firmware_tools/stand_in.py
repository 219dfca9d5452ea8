"""Stands in for systemctl, journalctl and udevadm, which need a booted machine.

It runs the installed unit's own commands, with the unit's user, groups and capabilities.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

UNIT = Path("/etc/systemd/system/joulepace-agent.service")
PID = Path("/run/agent.pid")
LOG = Path("/run/agent.log")


def values(key):
    lines = UNIT.read_text().splitlines()
    return [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]


def spawn(line):
    words = shlex.split(line.lstrip("-+"))
    if not line.lstrip("-").startswith("+"):
        [user], [groups] = values("User"), values("SupplementaryGroups")
        names = values("AmbientCapabilities")[0].lower().split()
        caps = ",".join(["-all", *(name.replace("cap_", "+") for name in names)])
        become = [f"--reuid={user}", f"--regid={user}", f"--groups={groups.replace(' ', ',')}"]
        words = ["setpriv", *become, f"--inh-caps={caps}", f"--ambient-caps={caps}", *words]
    with LOG.open("a") as log:
        return subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def is_active():
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{PID.read_text()}/stat").read_text()
    return False


def start():
    state = f"/var/lib/{values('StateDirectory')[0]}"
    subprocess.run(["install", "-d", "-m700", "-o", *values("User"), state], check=True)
    for line in values("ExecStartPre"):
        spawn(line).wait()
    PID.write_text(str(spawn(*values("ExecStart")).pid))


def stop():
    if is_active():
        os.kill(int(PID.read_text()), signal.SIGTERM)
    while is_active():
        time.sleep(0.02)
    for line in values("ExecStopPost"):
        if spawn(line).wait() and not line.startswith("-"):
            sys.exit(LOG.read_text())


if __name__ == "__main__":
    program, verb, *rest = sys.argv[1:]
    if program == "journalctl":
        print(LOG.read_text())
    elif program == "systemctl" and UNIT.name in rest:
        if verb in ("is-active", "is-enabled"):
            sys.exit(not is_active())
        if verb == "enable":
            start()
        elif verb == "stop":
            stop()
