"""Injects each kind of fault.

A fault is a generator. It takes effect, yields for as long as it lasts, and then undoes itself.
"""

import contextlib
import dataclasses
import resource
import signal
import subprocess

from chaos import budget_file
from chaos.host import send_signal
from chaos.invariants import require
from chaos.plan import IDLED, SHARED, TREES
from support.processes import JOULEPACE

# While one of these lasts, the host's process is not started again.
ENDING_KINDS = ("kill", "kill-all", "terminate")
CLOCK_JUMPS = ("-3600", "+3600", "-400d", "+400d", "-30", "+30", "-20y", "+10y")
LOSSES_PERCENT = (5, 15, 30, 50)
RATES_KBIT_S = (16, 64, 256)
# No node is taken from `shop`, so that those with workers always have a service.
DROPPED_NODES = (*(("idled", node) for node in IDLED), *(("blog", node) for node in SHARED))


def _kill(rack, host, fault):
    host.end()
    yield


def _terminate(rack, host, fault):
    host.end(signal.SIGTERM)
    yield


def _kill_all(rack, host, fault):
    """Kill every process of a host, as killing a container does. None is left to restore it."""
    host.kill_all()
    yield
    if host.name in TREES and not host.processes() and fault.variant < 0.7:
        command = [*JOULEPACE, "restore", *host.board.options, "--state-dir", host.disk]
        command.append("--keep-limit")
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        is_restored = done.returncode == 0 and not host.board.is_steered()
        require(is_restored, "lease", f"`restore` did not restore {host.name}: {done.stderr}")


def _freeze_pids(pids):
    for pid in pids:
        send_signal(pid, signal.SIGSTOP)
    yield
    for pid in pids:
        send_signal(pid, signal.SIGCONT)


def _kill_pids(pids):
    for pid in pids:
        send_signal(pid, signal.SIGKILL)
    yield


def _worker_pids(host, fault):
    """Return the id of one of the host's workers in a list, which is empty if it has none."""
    workers = host.processes("joulepace.worker")
    return [fault.pick(workers).pid] if workers else []


def _local_agent_pids(host):
    return [process.pid for process in host.local_agents()]


def _partition(rack, host, fault):
    rack.network.unplug(host.name)
    yield
    if not rack.has_fault(host.name, "partition"):
        rack.network.plug(host.name)


def _reload(rack, host, fault):
    if host is rack.haproxy:
        host.start("-sf", host.process.pid)
    else:
        host.process.send_signal(signal.SIGHUP)
    yield


def _jump_clock(rack, host, fault):
    host.set_clock(fault.pick(CLOCK_JUMPS))
    yield
    host.set_clock("+0")


def _lose_sensor(rack, host, fault):
    sensor = host.board.sensors / fault.pick(["hwmon0", "hwmon2"])
    hidden = host.folder / "hidden-sensor"
    sensor.rename(hidden)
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


def _during(context):
    with context:
        yield


def _lossy_link(rack, host, fault):
    return _during(rack.links.lossy(host.name, fault.pick(LOSSES_PERCENT)))


def _slow_link(rack, host, fault):
    return _during(rack.links.slow(host.name, fault.pick(RATES_KBIT_S)))


def _cut_budget(rack, host, fault):
    return _during(rack.budget_file.moved(fault.pick(budget_file.CUTS_W)))


def _raise_budget(rack, host, fault):
    return _during(rack.budget_file.moved(fault.pick(budget_file.RAISES_W)))


def _garble_budget(rack, host, fault):
    return _during(rack.budget_file.garbled(fault.pick(budget_file.GARBAGE)))


def _drop_service(rack, host, fault):
    return _during(rack.configuration.without(fault.pick(("blog", "blog", "idled"))))


def _drop_node(rack, host, fault):
    return _during(rack.configuration.without(*fault.pick(DROPPED_NODES)))


def _fail_wake(rack, host, fault):
    """Lose all wake-ups, and have another node's server fail so that one is needed."""
    failing = fault.pick([node for node in SHARED if not rack.switches.is_off(node)])
    rack.failing.add(failing)
    with rack.switches.deaf(exit_status=fault.number % 2):
        yield
    rack.failing.remove(failing)


def _mute_plug(rack, host, fault):
    rack.plug.fault = fault.pick(("drop", "hang", (200, "<html>", {})))
    yield
    rack.plug.fault = None


def aimed(rack, fault):
    """Return the fault, moved to a neighbour if its host is powered off."""
    running = [node for node in SHARED if not rack.switches.is_off(node)]
    if running and rack.switches.is_off(fault.host) and fault.kind != "lose-sensor":
        return dataclasses.replace(fault, host=running[0])
    return fault


def has_target(rack, fault):
    """Return whether the fault would hit something. It waits until then, so every fault counts."""
    host = rack.hosts[fault.host]
    if fault.kind == "fail-wake":
        return 0 < len(rack.switches.off()) < len(SHARED)
    if fault.kind.endswith("worker"):
        return bool(_worker_pids(host, fault))
    if fault.kind.endswith("local-agent"):
        return bool(_local_agent_pids(host))
    if fault.kind == "reload":
        return host.is_running and (host.name == "haproxy" or host.catches(signal.SIGHUP))
    return host.is_alive or fault.kind not in (*ENDING_KINDS, "freeze")


KINDS = {
    "kill": _kill,
    "kill-all": _kill_all,
    "kill-worker": lambda rack, host, fault: _kill_pids(_worker_pids(host, fault)),
    "kill-local-agent": lambda rack, host, fault: _kill_pids(_local_agent_pids(host)),
    "terminate": _terminate,
    "freeze": lambda rack, host, fault: _freeze_pids([host.process.pid]),
    "freeze-worker": lambda rack, host, fault: _freeze_pids(_worker_pids(host, fault)),
    "freeze-local-agent": lambda rack, host, fault: _freeze_pids(_local_agent_pids(host)),
    "partition": _partition,
    "reload": _reload,
    "jump-clock": _jump_clock,
    "lose-sensor": _lose_sensor,
    "fill-disk": _fill_disk,
    "lossy-link": _lossy_link,
    "slow-link": _slow_link,
    "cut-budget": _cut_budget,
    "raise-budget": _raise_budget,
    "garble-budget": _garble_budget,
    "drop-service": _drop_service,
    "drop-node": _drop_node,
    "fail-wake": _fail_wake,
    "mute-plug": _mute_plug,
}
