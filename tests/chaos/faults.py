"""How each kind of fault is made. One strikes, yields while it lasts, and then heals."""

import contextlib
import resource
import signal
import subprocess

from chaos.host import send
from chaos.invariants import require
from chaos.plan import TREES
from support.processes import JOULEPACE

# While one of these lasts, the host's process is not started again.
DOWNING = ("kill", "kill-all", "terminate")
JUMPS = ("-3600", "+3600", "-400d", "+400d", "-30", "+30", "-20y", "+10y")


def _kill(rack, host, fault):
    host.end()
    yield


def _terminate(rack, host, fault):
    host.end(signal.SIGTERM)
    yield


def _kill_all(rack, host, fault):
    """As `kill -9` of a whole container does. Nothing is left to restore the board."""
    host.is_doomed = host.is_abandoned = True
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in host.processes():
            send(each.pid, number)
    yield
    if host.name in TREES and not host.processes() and fault.dice < 0.7:
        words = [*JOULEPACE, "restore", *host.board.options, "--state-dir", host.disk]
        done = subprocess.run(words, capture_output=True, text=True, timeout=120)
        is_restored = done.returncode == 0 and not host.board.is_steered()
        require(is_restored, "lease", f"`restore` did not restore {host.name}: {done.stderr}")


def _frozen(pids):
    for pid in pids:
        send(pid, signal.SIGSTOP)
    yield
    for pid in pids:
        send(pid, signal.SIGCONT)


def _killed(pids):
    for pid in pids:
        send(pid, signal.SIGKILL)
    yield


def _worker(host, fault):
    workers = host.processes("joulepace.worker")
    return [fault.pick(workers).pid] if workers else []


def _companion(host):
    return [each.pid for each in host.companions()]


def _partition(rack, host, fault):
    rack.network.unplug(host.name)
    yield
    if not rack.suffers(host.name, "partition"):
        rack.network.plug(host.name)


def _reload(rack, host, fault):
    if host is rack.haproxy:
        host.start("-sf", host.process.pid)
    else:
        host.process.send_signal(signal.SIGHUP)
    yield


def _jump_clock(rack, host, fault):
    host.set_clock(fault.pick(JUMPS))
    yield
    host.set_clock("+0")


def _lose_sensor(rack, host, fault):
    sensor = host.board.sensors / fault.pick(["hwmon0", "hwmon2"])
    sensor.rename(hidden := host.folder / "hidden-sensor")
    yield
    hidden.rename(sensor)


def _fill_disk(rack, host, fault):
    def limit_files(size_bytes):
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))

    pid = host.process.pid
    host.fill_disk()
    # SQLite writes over its old log, which needs no room. On a copy-on-write disk it would.
    if host is rack.controller:
        limit_files(0)
    yield
    host.free_disk()
    limit_files(resource.RLIM_INFINITY)


def has_target(host, fault):
    """A fault waits for its target, so that every one that is counted has struck something."""
    if fault.kind.endswith("worker"):
        return bool(_worker(host, fault))
    if fault.kind.endswith("companion"):
        return bool(_companion(host))
    if fault.kind == "reload":
        return host.is_running and (host.name == "haproxy" or host.catches(signal.SIGHUP))
    return host.is_alive or fault.kind not in (*DOWNING, "freeze")


KINDS = {
    "kill": _kill,
    "kill-all": _kill_all,
    "kill-worker": lambda rack, host, fault: _killed(_worker(host, fault)),
    "kill-companion": lambda rack, host, fault: _killed(_companion(host)),
    "terminate": _terminate,
    "freeze": lambda rack, host, fault: _frozen([host.process.pid]),
    "freeze-worker": lambda rack, host, fault: _frozen(_worker(host, fault)),
    "freeze-companion": lambda rack, host, fault: _frozen(_companion(host)),
    "partition": _partition,
    "reload": _reload,
    "jump-clock": _jump_clock,
    "lose-sensor": _lose_sensor,
    "fill-disk": _fill_disk,
}
