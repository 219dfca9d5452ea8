"""No node is powered off while it is in use, and none stays off in silence."""

from collections import Counter

from chaos.budget_file import USUAL_W
from chaos.invariants import Invariant
from chaos.plan import SERVICES, SHARED
from chaos.web import read_servers

# A command that is on its way cannot heed a reload. This counts time in which the controller works.
IN_FLIGHT_S = 3.0
# A woken node is overdue after this long, or after 1.5 boots and an interval if that is known.
UNTIMED_BOOT_S = 6.0
GRACE_S = 5.0


class SwitchingInvariant(Invariant):
    """Checks each node as it is powered off, and what `status` says while it is."""

    name = "switching"

    def __init__(self, rack):
        super().__init__(rack)
        self._servers = [(name, node) for name in SERVICES for node in SERVICES[name]]
        self._members = set()
        self._haproxy_start = 0
        # This is how long the controller has had to learn that a service uses a node as it does.
        self._known_s = Counter()
        # For each node that is off in silence, these are how long that has lasted, and may last.
        self._silent_s = Counter()
        self._allowed_s = {}
        self._reported = set()
        self._start = 0
        self._is_cut = False

    def on_tick(self, step_s):
        rack = self.rack
        is_new_haproxy = self._haproxy_start != rack.haproxy.starts
        self._haproxy_start = rack.haproxy.starts
        step_s = 0.0 if rack.is_hindered("controller", "haproxy") else step_s
        for server in self._servers:
            is_member = server in self._members and rack.configuration.has(*server)
            self._known_s[server] += step_s
            if is_new_haproxy or not is_member:
                self._known_s[server] = 0.0
        self._silent_s = Counter({node: self._silent_s[node] + step_s for node in self._allowed_s})
        self.require(not rack.plug.outlet.switches, "the plug of a node that is never off was cut")

    def on_power_off(self, host):
        rack = self.rack
        for (service, node), server in (read_servers() or {}).items():
            if node == host.name and self._known_s[service, node] > IN_FLIGHT_S:
                self.require(
                    server.is_out or not server.is_up,
                    f"{node} is powered off while {service} sends it requests",
                )
        # A bad link may deliver a loan that was long taken back, and a budget may not wait.
        if host.is_alive and not (self._is_cut or rack.has_bad_link(host.name, "controller")):
            workers = host.relayed_workers()
            self.require(not workers, f"{host.name} is powered off under its workers: {workers}")
        self.counts["nodes powered off"] += 1

    def on_status(self, reading):
        status = reading.status
        self._members = {(name, node.name) for node in status.nodes for name in node.services}
        self._is_cut = any(budget.max_w < USUAL_W for budget in status.budgets)
        problems = [*status.problems, *(text for each in status.services for text in each.problems)]
        if reading.start != self._start or not self.rack.configuration.is_whole:
            self._start = reading.start
            self._silent_s.clear()
        boots_s = {node.name: node.boot_s for node in status.nodes}
        off = self.rack.switches.off().intersection(SHARED)
        reported = {node for node in off if any(node in text for text in problems)}
        self.counts["nodes reported while off"] += len(reported - self._reported)
        self._reported = reported
        self._allowed_s = {
            node: max(UNTIMED_BOOT_S, 1.5 * (boots_s.get(node) or 0.0) + 1) + GRACE_S
            for node in off - reported
            if not any(service.parked.get(node) == "off" for service in status.services)
        }
        for node, allowed_s in self._allowed_s.items():
            self.require(
                self._silent_s[node] <= allowed_s,
                f"{node} has been off for {self._silent_s[node]:.1f} s, and status does not say so",
            )
