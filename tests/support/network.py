"""Makes hosts for a test: network namespaces around a bridge that lies in one more."""

import os
import subprocess

import pytest

from support.processes import program_or_skip


class Network:
    """A private network of hosts that can be unplugged.

    Nothing is added to this machine's own namespace, and there is no route out. The host "hub" has
    the bridge, and the address `HUB_ADDRESS`.
    """

    HUB_ADDRESS = "10.77.0.1"

    def __init__(self):
        self._ip = program_or_skip("ip", "iproute2")
        self._names = []
        try:
            self._add("hub")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces take root: {error.stderr}")
        self._in("hub", "link add hub type bridge")
        self._in("hub", f"addr add {self.HUB_ADDRESS}/24 dev hub")
        self._in("hub", "link set hub up")

    def add_host(self, host):
        self._add(host)
        self._in(
            "hub", f"link add to-{host} type veth peer name eth0 netns {self._namespace(host)}"
        )
        self._in("hub", f"link set to-{host} up")
        self._in(host, f"addr add 10.77.0.{len(self._names)}/24 dev eth0")
        self._in(host, "link set eth0 up")
        self.plug(host)

    def on(self, host):
        """Return the prefix that runs a command on `host`, as the same process."""
        return [self._ip, "netns", "exec", self._namespace(host)]

    def unplug(self, host):
        """Make a host's packets vanish, without a sign to either side."""
        self._in("hub", f"link set to-{host} nomaster")

    def plug(self, host):
        self._in("hub", f"link set to-{host} master hub")

    def close(self):
        for name in self._names:
            self._run("netns", "delete", name)

    def _namespace(self, host):
        return f"joulepace-{os.getpid()}-{host}"

    def _add(self, host):
        self._run("netns", "add", self._namespace(host))
        self._names.append(self._namespace(host))
        self._in(host, "link set lo up")

    def _in(self, host, command):
        self._run("-n", self._namespace(host), *command.split())

    def _run(self, *words):
        subprocess.run([self._ip, *words], check=True, capture_output=True, text=True)
