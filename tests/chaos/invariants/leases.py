"""No board stays at our frequency after its lease."""

from collections import defaultdict

from chaos.invariants import Invariant, Stopwatch
from chaos.plan import GOVERNED

# docs/boards.md promises these times to restore a board. A busy machine may add the grace.
AT_ONCE_S = 0.0
LAPSE_S = 8.0
GRACE_S = 3.0
# A host whose processes were all killed is excused until it has run again for this long.
RESTART_GRACE_S = 20.0


class LeaseInvariant(Invariant):
    """Checks that each board is restored in time, however its lease ends."""

    name = "lease"

    def __init__(self, rack):
        super().__init__(rack)
        self._stopwatches = defaultdict(Stopwatch)
        self._steered = set()

    def on_tick(self, step_s):
        for host in self.rack.hosts_with_boards():
            is_steered = host.board.is_steered()
            starting = {host.starts} if host.is_unrestorable and host.is_running else set()
            restarted_s = self._stopwatches[host.name].run(starting, step_s)
            if restarted_s > RESTART_GRACE_S or not is_steered:
                host.expect_restoring()
            for what, limit_s, causes in self._lease_endings(host):
                stopwatch = self._stopwatches[host.name, what]
                seconds = stopwatch.run(set() if host.is_unrestorable else causes, step_s)
                if is_steered:
                    self.require(
                        seconds <= limit_s + GRACE_S,
                        f"{host.name} is still steered {seconds:.1f} s after {sorted(causes)}",
                    )
                elif causes and host.name in self._steered and not host.is_unrestorable:
                    self.counts[f"boards restored after {what}"] += 1
                    self.record_time(f"to restore after {what}", seconds)
            if is_steered:
                self._steered.add(host.name)
            else:
                self._steered.discard(host.name)

    def _lease_endings(self, host):
        """Yield each way in which a host's lease ends, its time limit, and its present causes."""
        rack = self.rack
        name = host.name
        if name == "local":
            local_agents = host.local_agents()
            is_dead = not host.processes("joulepace.agent.local") or (
                host.is_alive
                and not local_agents
                and not rack.has_fault(name, "freeze-local-agent")
            )
            silent = rack.outages(name)
            silent |= {
                (f"local agent {agent.pid}", "frozen") for agent in local_agents if agent.is_frozen
            }
        else:
            is_dead = not host.is_alive
            silent = rack.outages(name, "controller")
            source = "haproxy" if name in GOVERNED else "paced"
            input_outages = rack.outages(source)
            # A message that a bad link has held up renews a lease after its sender has gone.
            if rack.has_bad_link(name, "controller", source):
                silent = input_outages = set()
            yield "its source or program was lost", LAPSE_S, set() if silent else input_outages
            yield "its node fell silent", LAPSE_S, rack.outages(name)
        yield "its agent ended", AT_ONCE_S, {(name, "ended")} if is_dead else set()
        yield "orders ceased", LAPSE_S, silent
