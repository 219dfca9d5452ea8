"""Plays a plan of faults on the rack, and passes all that it observes to every invariant."""

import contextlib
import http.client
import json
import signal
import sys
import threading
import time
from collections import Counter, deque
from typing import NamedTuple

from joulepace.common.errors import JoulepaceError
from joulepace.wire.client import ask_status
from joulepace.wire.status import Status

from chaos import faults, web
from chaos.configuration import CONTROLLER_ADDRESS, ENDPOINT, HTTP_PORT
from chaos.invariants import require
from chaos.invariants.budget import BudgetInvariant
from chaos.invariants.energy import EnergyInvariant
from chaos.invariants.leases import LeaseInvariant
from chaos.invariants.limits import LimitInvariant
from chaos.invariants.loops import LoopInvariant
from chaos.invariants.servers import ServerInvariant
from chaos.invariants.sharing import SharingInvariant
from chaos.invariants.state import StateInvariant
from chaos.invariants.survival import SurvivalInvariant
from chaos.invariants.switching import SwitchingInvariant
from chaos.invariants.weights import WeightInvariant
from chaos.plan import AGENTS, GOVERNED, LENT, PROGRAMS

TICK_S = 0.1
POLL_S = 0.2
SCRAPE_S = 1.0
# A longer tick means that the machine stood still, and the product with it.
LONGEST_TICK_S = 0.3
RECOVERY_S = 120.0
LOG_WAITING_EVERY_S = 15.0
RESTART_S = 1.0


class StatusReading(NamedTuple):
    """One answer of the controller, and when it was asked for and received."""

    status: Status
    # This numbers the start of the controller that answered.
    start: int
    asked_s: float
    answered_s: float


class ChaosRun:
    """Starts a rack, injects faults into it, and restarts its processes as they end.

    Three threads poll the controller, its metrics and HAProxy, and queue what they observe. The
    invariants are called only from the main thread, once in each tick.
    """

    def __init__(self, rack, fault_log):
        rack.start()
        self.injected = Counter()
        self.most_at_once = 0
        self._rack = rack
        self._fault_log = fault_log
        self._energy = EnergyInvariant(rack)
        self._loops = LoopInvariant(rack)
        self.invariants = [
            LeaseInvariant(rack),
            ServerInvariant(rack),
            WeightInvariant(rack),
            SwitchingInvariant(rack),
            SharingInvariant(rack),
            BudgetInvariant(rack),
            LimitInvariant(rack),
            self._energy,
            StateInvariant(rack),
            self._loops,
            SurvivalInvariant(rack),
        ]
        self._outputs = {name: rack.hosts[name].output.open() for name in PROGRAMS}
        self._unread = dict.fromkeys(PROGRAMS, "")
        self._observations = deque()
        self._last_reading = None
        # This holds when each host's last process was found to have ended.
        self._ended_s = {}
        self._restarts_hosts = True
        self._powered_off = set()
        self._started_s = self._ticked_s = time.monotonic()
        for poll in (self._poll_status, self._poll_metrics, self._poll_haproxy):
            threading.Thread(target=self._poll_forever, args=(poll,), daemon=True).start()

    def play(self, plan):
        """Play each round, with a full recovery after it, and then shut the rack down."""
        self._recover(also_local=True)
        for planned in plan:
            self._play_round(list(planned))
            self._recover()
        self._shut_down()

    def log(self, text):
        """Write a line with its time to the log of faults, and to standard error."""
        line = f"{time.strftime('%T')} {time.monotonic() - self._started_s:6.1f} s  {text}"
        for file in (self._fault_log, sys.stderr):
            print(line, file=file, flush=True)

    def _play_round(self, planned):
        """Inject each fault once it is due and has a target, and return when all have ended."""
        rack = self._rack
        started_s = time.monotonic()
        # This maps each active fault to when it ends, and to the generator that undoes it.
        active = {}
        while planned or active:
            now_s = time.monotonic()
            for fault, (ends_s, generator) in list(active.items()):
                if now_s >= ends_s:
                    del active[fault]
                    rack.remove_fault(fault)
                    next(generator, None)
            self._tick()
            late_s = now_s - started_s - planned[0].start_s if planned else 0.0
            require(late_s < RECOVERY_S, "recovery", f"{planned[:1]} finds no target")
            fault = self._next_ready(planned, now_s - started_s)
            if fault:
                planned.remove(fault)
                fault = faults.aimed(rack, fault)
                self.log(fault)
                rack.add_fault(fault)
                generator = faults.KINDS[fault.kind](rack, rack.hosts[fault.host], fault)
                next(generator)
                active[fault] = time.monotonic() + fault.duration_s, generator
                self.injected[fault.kind] += 1
                self.most_at_once = max(self.most_at_once, len(active))

    def _next_ready(self, planned, elapsed_s):
        rack = self._rack
        for fault in planned:
            if elapsed_s >= fault.start_s and faults.has_target(rack, faults.aimed(rack, fault)):
                return fault
        return None

    def _recover(self, also_local=False):
        """Wait until everything works again, so that each round starts with something to lose."""
        started_s = time.monotonic()
        steps = dict(self._loops.steps)
        totals_j = dict(self._energy.totals_j)

        def find_problems():
            reading = self._last_reading
            if not (reading and reading.asked_s > started_s):
                return ["the controller does not answer"]
            leased = {node.name for node in reading.status.nodes if node.leased}
            off = self._powered_off
            problems = [f"{name} is not governed" for name in GOVERNED if name not in leased | off]
            for name in AGENTS:
                if self._energy.totals_j[name] <= totals_j[name] and name not in off:
                    problems.append(f"{name} counts no energy")
            for name in PROGRAMS:
                if self._loops.steps[name] <= steps[name]:
                    problems.append(f"{name} makes no step")
            # The service `idled` need not park: idling saves so little that it may do without.
            if not off:
                problems.append("no node is powered off")
            services = {service.name: service for service in reading.status.services}
            for name in ("shop", "blog"):
                if not (name in services and services[name].weights):
                    problems.append(f"{name} sets no weights")
                elif services[name].parked != dict.fromkeys(off, "off"):
                    problems.append(f"{name} has parked {services[name].parked}")
            if leased.isdisjoint(LENT):
                problems.append("paced steers nothing")
            if also_local and not self._rack.hosts["local"].board.is_steered():
                problems.append("local steers nothing")
            return problems

        self._wait_until_clear(find_problems)
        self.log(f"all is well after {time.monotonic() - started_s:.1f} s")

    def _shut_down(self):
        """Stop the hosts in order. Every board must be restored, and no process may be left."""
        rack = self._rack
        self._restarts_hosts = False

        def find_steering():
            steered = [host for host in rack.hosts_with_boards() if host.board.is_steered()]
            # A board that was killed whole and then powered off has had no next start.
            problems = [f"{host.name} is steered" for host in steered if not host.is_unrestorable]
            if "controller" not in self._ended_s:
                problems.append("the controller runs")
            return problems

        def find_processes():
            names = (*AGENTS, *PROGRAMS)
            return [f"{name} has processes left" for name in names if rack.hosts[name].processes()]

        # The last stop must be one that is held to putting everything back.
        self._wait_until_clear(lambda: ["a link is bad"] if rack.has_bad_link("controller") else [])
        for name in ("controller", *PROGRAMS):
            rack.hosts[name].end(signal.SIGTERM)
        self._wait_until_clear(find_steering)
        for name in AGENTS:
            rack.hosts[name].end(signal.SIGTERM)
        self._wait_until_clear(find_processes)

    def _wait_until_clear(self, find_problems):
        """Tick until `find_problems` returns an empty list, which must happen in `RECOVERY_S`."""
        waited_s = 0.0
        while problems := find_problems():
            before_s = waited_s
            waited_s += self._tick()
            if waited_s // LOG_WAITING_EVERY_S > before_s // LOG_WAITING_EVERY_S:
                self.log(f"waiting, as {', '.join(problems)}")
            require(waited_s < RECOVERY_S, "recovery", f"after {RECOVERY_S:g} s: {problems}")

    def _tick(self):
        """Sleep briefly, check all that was observed, and return the time that counts as passed."""
        time.sleep(TICK_S)
        now_s = time.monotonic()
        step_s = min(now_s - self._ticked_s, LONGEST_TICK_S)
        self._ticked_s = now_s
        while self._observations:
            event, observation = self._observations.popleft()
            if event == "on_status":
                self._last_reading = observation
                self._rack.on_answer(observation.answered_s - observation.asked_s)
            self._notify(event, observation)
        for name, output in self._outputs.items():
            *lines, self._unread[name] = (self._unread[name] + output.read()).split("\n")
            for line in lines:
                self._notify("on_output", name, json.loads(line))
        self._follow_switches()
        self._notify("on_tick", step_s)
        self._reload_if_due()
        for host in self._rack.hosts.values():
            self._supervise(host, now_s)
        return step_s

    def _follow_switches(self):
        """Shut down the nodes that have been powered off since the last tick."""
        off = self._rack.switches.off()
        for name in off - self._powered_off:
            self._notify("on_power_off", self._rack.hosts[name])
            self._rack.hosts[name].end(signal.SIGTERM)
        self._powered_off = off

    def _reload_if_due(self):
        """Have the controller read a changed configuration, once it can take that on."""
        rack = self._rack
        controller = rack.controller
        if (
            rack.configuration.is_unread
            and not (controller.is_meant_to_end or rack.has_fault("controller", "fill-disk"))
            and controller.catches(signal.SIGHUP)
        ):
            rack.configuration.is_unread = False
            controller.process.send_signal(signal.SIGHUP)

    def _supervise(self, host, now_s):
        """Restart a host's process as systemd would, but not while a fault keeps it down."""
        if self._rack.has_fault(host.name, "fill-disk"):
            host.fill_disk()
        if host.is_alive:
            return
        if host.name not in self._ended_s:
            self._ended_s[host.name] = now_s
            self._notify("on_exit", host)
        is_due = host.is_meant_to_end or now_s > self._ended_s[host.name] + RESTART_S
        if (
            self._restarts_hosts
            and is_due
            and host.name not in self._powered_off
            and not self._rack.has_fault(host.name, *faults.ENDING_KINDS)
        ):
            del self._ended_s[host.name]
            host.start()

    def _notify(self, event, *details):
        for invariant in self.invariants:
            getattr(invariant, event)(*details)

    def _poll_forever(self, poll):
        while True:
            time.sleep(POLL_S)
            poll()

    def _poll_status(self):
        start = self._rack.controller.starts
        asked_s = time.monotonic()
        with contextlib.suppress(JoulepaceError):
            status = ask_status(ENDPOINT, self._rack.identity, timeout_s=1.0)
            if start == self._rack.controller.starts:
                self._observations.append(
                    ("on_status", StatusReading(status, start, asked_s, time.monotonic()))
                )

    def _poll_metrics(self):
        time.sleep(SCRAPE_S)
        connection = http.client.HTTPConnection(CONTROLLER_ADDRESS, HTTP_PORT, timeout=1.0)
        with (
            contextlib.closing(connection),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", "/metrics")
            self._observations.append(("on_metrics", connection.getresponse().read().decode()))

    def _poll_haproxy(self):
        servers = web.read_servers()
        if servers is not None:
            self._observations.append(("on_servers", servers))
