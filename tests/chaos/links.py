"""Makes a host's link lossy or slow, in both directions and inside the suite's namespaces.

Not every kernel has netem. So nftables drops the packets, and a token bucket queues them.
"""

import contextlib
import subprocess

from joulepace.sim.testbed.processes import find_program

# A slow link queues a packet for at most this long, and drops those that would wait longer.
MAX_DELAY_MS = 800


class Links:
    """The links between a `Network`'s hosts and its bridge."""

    def __init__(self, network):
        self._network = network
        self._nft = find_program("nft", "nftables")
        self._tc = find_program("tc", "iproute2")

    @contextlib.contextmanager
    def lossy(self, host, percent):
        """Drop this share of the packets. That happens as they arrive, so no sender is told."""
        table = f"netdev lossy-{host}"
        script = (
            f"add table {table}; "
            f'add chain {table} in {{ type filter hook ingress device "DEVICE" priority 0; }}; '
            f"add rule {table} in numgen random mod 100 < {percent} drop"
        )
        self._at_both_ends(host, self._nft, script)
        yield
        self._at_both_ends(host, self._nft, f"delete table {table}")

    @contextlib.contextmanager
    def slow(self, host, rate_kbit_s):
        """Let packets through at this rate, so that they wait in a queue."""
        bucket = f"tbf rate {rate_kbit_s}kbit burst 1600 latency {MAX_DELAY_MS}ms"
        self._at_both_ends(host, self._tc, f"qdisc add dev DEVICE root {bucket}")
        yield
        self._at_both_ends(host, self._tc, "qdisc delete dev DEVICE root")

    def _at_both_ends(self, host, program, arguments):
        for end, device in ((host, "eth0"), ("hub", f"to-{host}")):
            words = arguments.replace("DEVICE", device).split()
            subprocess.run([*self._network.on(end), program, *words], check=True)
