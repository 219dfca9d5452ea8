"""The controller's configuration, from which faults drop services and nodes."""

import contextlib
import json

from chaos import web
from chaos.budget_file import MAX_W
from chaos.plan import PLUGGED, SERVICES, SHARED

# The first host that is added to the network gets this address.
CONTROLLER_ADDRESS = "10.77.0.2"
ENDPOINT = f"tcp://{CONTROLLER_ADDRESS}:5570"
HTTP_PORT = 9570


class Configuration:
    """The file is rewritten at each change, and `is_unread` until the controller is told."""

    def __init__(self, path, state_file, switches, plug_url, budget_path):
        self.path = path
        self._switches = switches
        # Each of these is a service and one of its nodes, or None for the whole service.
        self._dropped = set()
        self._head = f"""\
listen = "{ENDPOINT}"
keys = "keys"
state = "{state_file}"
http = "{CONTROLLER_ADDRESS}:{HTTP_PORT}"

[[budget]]
name = "site"
nodes = ["web*", "app*"]
max_w = {MAX_W}
max_w_file = "{budget_path}"

[[node]]
name = "{PLUGGED}"
plug = {{ model = "shelly", url = "{plug_url}" }}
"""
        self._write()
        self.is_unread = False

    @property
    def is_whole(self):
        """Return whether nothing is dropped, and the controller has been told so."""
        return not (self._dropped or self.is_unread)

    def has(self, service, node):
        """Return whether the file gives this node to this service."""
        return self._dropped.isdisjoint({(service, None), (service, node)})

    @contextlib.contextmanager
    def without(self, service, node=None):
        """Leave out a service, or only one of its nodes."""
        self._dropped.add((service, node))
        self._write()
        yield
        self._dropped.remove((service, node))
        self._write()

    def _write(self):
        services = [name for name in SERVICES if (name, None) not in self._dropped]
        draft = self.path.with_suffix(".draft")
        draft.write_text(self._head + "".join(map(self._service, services)))
        draft.replace(self.path)
        self.is_unread = True

    def _service(self, name):
        nodes = ["app*"] if name == "shop" else [n for n in SERVICES[name] if self.has(name, n)]
        text = f"""
[[service]]
name = "{name}"
target_ms = 500
interval_s = 1
nodes = {json.dumps([*nodes, f"{web.SPARE}-{name}"])}
[service.haproxy]
socket = "tcp://{web.ADDRESS}:{web.STATS_PORT}"
frontend = "{name}-in"
backend = "{name}"
log = "udp://{CONTROLLER_ADDRESS}:{web.LOG_PORT}"
[service.parking]
"""
        if SERVICES[name] == SHARED:
            # Two nodes of different makes stay on, so that there are weights to set.
            text += f"""\
min_nodes = 2
max_cycles_per_day = 10000
power_off = {json.dumps(self._switches.power_off_command)}
wake = {json.dumps(self._switches.wake_command)}
"""
        return text
