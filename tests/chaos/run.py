"""Plays a plan on the rack, and shows every invariant what can be seen."""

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
from chaos.invariants import require
from chaos.invariants.energy import Energy
from chaos.invariants.leases import Leases
from chaos.invariants.loops import Loops
from chaos.invariants.servers import Servers
from chaos.invariants.state import State
from chaos.invariants.survival import Survival
from chaos.plan import AGENTS, GOVERNED, LENT, PROGRAMS
from chaos.rack import CONTROLLER_ADDRESS, ENDPOINT, HTTP_PORT

TICK_S = 0.1
LOOK_S = 0.2
SCRAPE_S = 0.5
# A longer tick means that the machine stood still, and the product with it.
LONGEST_TICK_S = 0.3
RECOVERY_S = 120.0
NOTE_S = 15.0
RESTART_S = 1.0


class Seen(NamedTuple):
    status: Status
    # Which of the controller's starts has answered.
    start: int
    asked_s: float
    answered_s: float


class Run:
    def __init__(self, rack, journal):
        rack.start()
        self.struck = Counter()
        self.most_at_once = 0
        self._rack, self._journal = rack, journal
        self._energy, self._loops, self._servers = Energy(rack), Loops(rack), Servers(rack)
        self.invariants = [Leases(rack), self._servers, self._energy, State(rack), self._loops]
        self.invariants.append(Survival(rack))
        self._outputs = {name: rack.hosts[name].output.open() for name in PROGRAMS}
        self._unread = dict.fromkeys(PROGRAMS, "")
        self._sights = deque()
        self._seen = None
        # When each host's last process was found to have ended.
        self._ended_s = {}
        self._restarts = True
        self._started_s = self._ticked_s = time.monotonic()
        for look in (self._look_at_controller, self._look_at_metrics, self._look_at_haproxy):
            threading.Thread(target=self._keep_looking, args=(look,), daemon=True).start()

    def play(self, plan):
        self._recover(also_local=True)
        for planned in plan:
            self._play_round(list(planned))
            self._recover()
        self._wind_up()

    def note(self, text):
        line = f"{time.strftime('%T')} {time.monotonic() - self._started_s:6.1f} s  {text}"
        for file in (self._journal, sys.stderr):
            print(line, file=file, flush=True)

    def _play_round(self, planned):
        rack, started_s, lasting = self._rack, time.monotonic(), {}
        while planned or lasting:
            now_s = time.monotonic()
            for fault, (ends_s, course) in list(lasting.items()):
                if now_s >= ends_s:
                    del lasting[fault]
                    rack.faults.remove(fault)
                    next(course, None)
            self._tick()
            late_s = now_s - started_s - planned[0].at_s if planned else 0.0
            require(late_s < RECOVERY_S, "recovery", f"{planned[:1]} finds nothing to strike")
            due = (each for each in planned if now_s >= started_s + each.at_s)
            if fault := next((f for f in due if faults.has_target(rack.hosts[f.host], f)), None):
                self.note(fault)
                planned.remove(fault)
                rack.faults.append(fault)
                next(course := faults.KINDS[fault.kind](rack, rack.hosts[fault.host], fault))
                lasting[fault] = time.monotonic() + fault.lasts_s, course
                self.struck[fault.kind] += 1
                self.most_at_once = max(self.most_at_once, len(lasting))

    def _recover(self, also_local=False):
        """Left alone, all must come back. So each round also starts with something to lose."""
        started_s, steps = time.monotonic(), dict(self._loops.steps)
        totals_j = dict(self._energy.totals_j)

        def lacking():
            hosts = self._rack.hosts
            if not (self._seen and self._seen.asked_s > started_s):
                return ["the controller does not answer"]
            leased = {node.name for node in self._seen.status.nodes if node.leased}
            checks = {
                "is not governed": [name for name in GOVERNED if name not in leased],
                "counts no energy": [n for n in AGENTS if self._energy.totals_j[n] <= totals_j[n]],
                "makes no step": [n for n in PROGRAMS if self._loops.steps[n] <= steps[n]],
                # Idling saves so little that the policy may well do without it.
                "parks nothing": ["powered"] * (not self._rack.powered_off()),
                "steers nothing": ["paced"] * leased.isdisjoint(LENT)
                + ["local"] * (also_local and not hosts["local"].board.is_steered()),
            }
            return [f"{name} {what}" for what, names in checks.items() for name in names]

        self._wait_for(lacking)
        self.note(f"all is well after {time.monotonic() - started_s:.1f} s")

    def _wind_up(self):
        rack, self._restarts = self._rack, False
        for name in ("controller", *PROGRAMS):
            rack.hosts[name].end(signal.SIGTERM)
        self._wait_for(
            lambda: (
                [f"{host.name} is steered" for host in rack.boarded() if host.board.is_steered()]
                + ["the controller runs"] * ("controller" not in self._ended_s)
            )
        )
        for name in AGENTS:
            rack.hosts[name].end(signal.SIGTERM)
        names = (*AGENTS, *PROGRAMS)
        self._wait_for(
            lambda: [f"{n} has processes left" for n in names if rack.hosts[n].processes()]
        )

    def _wait_for(self, lacking):
        waited_s = 0.0
        while found := lacking():
            before_s, waited_s = waited_s, waited_s + self._tick()
            if waited_s // NOTE_S > before_s // NOTE_S:
                self.note(f"waiting, as {', '.join(found)}")
            require(waited_s < RECOVERY_S, "recovery", f"after {RECOVERY_S:g} s: {found}")

    def _tick(self):
        time.sleep(TICK_S)
        now_s = time.monotonic()
        step_s, self._ticked_s = min(now_s - self._ticked_s, LONGEST_TICK_S), now_s
        while self._sights:
            event, sight = self._sights.popleft()
            self._seen = sight if event == "on_status" else self._seen
            self._tell(event, sight)
        for name, output in self._outputs.items():
            *lines, self._unread[name] = (self._unread[name] + output.read()).split("\n")
            for line in lines:
                self._tell("on_news", name, json.loads(line))
        self._tell("on_tick", step_s)
        for host in self._rack.hosts.values():
            self._supervise(host, now_s)
        return step_s

    def _supervise(self, host, now_s):
        """As systemd would, but it waits for a fault to end."""
        if self._rack.suffers(host.name, "fill-disk"):
            host.fill_disk()
        if host.is_alive:
            return
        if host.name not in self._ended_s:
            self._ended_s[host.name] = now_s
            self._tell("on_exit", host)
        is_due = host.is_doomed or now_s > self._ended_s[host.name] + RESTART_S
        if self._restarts and is_due and not self._rack.suffers(host.name, *faults.DOWNING):
            del self._ended_s[host.name]
            host.start()

    def _tell(self, event, *details):
        for invariant in self.invariants:
            getattr(invariant, event)(*details)

    def _keep_looking(self, look):
        while True:
            time.sleep(LOOK_S)
            look()

    def _look_at_controller(self):
        start, asked_s = self._rack.controller.starts, time.monotonic()
        with contextlib.suppress(JoulepaceError):
            status = ask_status(ENDPOINT, self._rack.identity, timeout_s=1.0)
            if start == self._rack.controller.starts:
                self._sights.append(("on_status", Seen(status, start, asked_s, time.monotonic())))

    def _look_at_metrics(self):
        time.sleep(SCRAPE_S)
        link = http.client.HTTPConnection(CONTROLLER_ADDRESS, HTTP_PORT, timeout=1.0)
        with contextlib.closing(link), contextlib.suppress(OSError, http.client.HTTPException):
            link.request("GET", "/metrics")
            self._sights.append(("on_metrics", link.getresponse().read().decode()))

    def _look_at_haproxy(self):
        if (out := web.servers_out()) is not None:
            self._sights.append(("on_servers", out))
