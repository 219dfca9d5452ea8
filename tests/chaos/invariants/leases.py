"""No board stays at our frequency after its lease."""

from collections import defaultdict

from chaos.invariants import Invariant, Stopwatch
from chaos.plan import GOVERNED

# The promises of docs/boards.md, and what a busy machine may add to them.
AT_ONCE_S, LAPSE_S, GRACE_S = 0.0, 8.0, 3.0
START_S = 20.0


class Leases(Invariant):
    name = "lease"

    def __init__(self, rack):
        super().__init__(rack)
        self._watches = defaultdict(Stopwatch)
        self._steered = set()

    def on_tick(self, step_s):
        for host in self.rack.boarded():
            is_steered = host.board.is_steered()
            starting = {host.starts} if host.is_abandoned and host.is_running else set()
            if self._watches[host.name].run(starting, step_s) > START_S or not is_steered:
                host.is_abandoned = False
            for what, limit_s, causes in self._ends(host):
                key = host.name, what
                seconds = self._watches[key].run(set() if host.is_abandoned else causes, step_s)
                if is_steered:
                    self.require(
                        seconds <= limit_s + GRACE_S,
                        f"{host.name} is still steered {seconds:.1f} s after {sorted(causes)}",
                    )
                elif causes and host.name in self._steered and not host.is_abandoned:
                    self.counts[f"boards restored after {what}"] += 1
                    self.took(f"to restore after {what}", seconds)
            (self._steered.add if is_steered else self._steered.discard)(host.name)

    def _ends(self, host):
        """Each way in which its lease ends, how soon, and the causes that are at work now."""
        rack, name = self.rack, host.name
        if name == "local":
            companions = host.companions()
            is_dead = not host.processes("joulepace.agent.local") or (
                host.is_alive and not companions and not rack.suffers(name, "freeze-companion")
            )
            silent = rack.cuts(name)
            silent |= {(f"companion {each.pid}", "frozen") for each in companions if each.is_frozen}
        else:
            is_dead, silent = not host.is_alive, rack.cuts(name, "controller")
            master = rack.cuts("haproxy" if name in GOVERNED else "paced")
            yield "its source or program was lost", LAPSE_S, set() if silent else master
            yield "its node fell silent", LAPSE_S, rack.cuts(name)
        yield "its agent ended", AT_ONCE_S, {(name, "ended")} if is_dead else set()
        yield "orders ceased", LAPSE_S, silent
