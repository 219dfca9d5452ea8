"""Stand-ins for smart plugs: HTTP servers on loopback, written from the makers' interfaces."""

import base64
import hashlib
import json
import re
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

from joulepace.controller.power.settings import PlugSettings

NOT_FOUND = 404, "Not Found", {}


class Outlet:
    """One relay with its meter and its flip-back timer. It starts switched on."""

    def __init__(self, lock):
        self._lock = lock
        self.is_on = True
        # This has each change of state.
        self.switches = []
        # This is when the timer runs out, and what it then switches to.
        self.timer = None
        self._load_w = 4.0
        self._energy_j = 0.0
        self._counted_s = time.monotonic()
        self._callbacks = []

    @property
    def power_w(self):
        """Setting this sets what the board draws whenever the outlet is on."""
        return self._load_w if self.is_on else 0.0

    @power_w.setter
    def power_w(self, power_w):
        with self._lock:
            self._count()
            self._load_w = power_w

    @property
    def energy_j(self):
        with self._lock:
            self._count()
            return self._energy_j

    @energy_j.setter
    def energy_j(self, energy_j):
        with self._lock:
            self._count()
            self._energy_j = energy_j

    def on_switch(self, callback):
        """Call `callback(is_on)` at each change, on a thread of the plug, before it answers."""
        self._callbacks.append(callback)

    def switch(self, is_on, flip_back_s=None, *, keeps_timer=False):
        """Switch the relay, as a request or the plug's button does."""
        with self._lock:
            self._count()
            if flip_back_s:
                self.timer = time.monotonic() + flip_back_s, not is_on
            elif not keeps_timer:
                self.timer = None
            if is_on != self.is_on:
                self.is_on = is_on
                self.switches.append(is_on)
                for callback in self._callbacks:
                    callback(is_on)

    def run_timer(self):
        with self._lock:
            if self.timer and time.monotonic() >= self.timer[0]:
                self.switch(self.timer[1])

    def _count(self):
        now_s = time.monotonic()
        self._energy_j += self.power_w * (now_s - self._counted_s)
        self._counted_s = now_s


class StandInPlug:
    """A plug that serves from its making until `close`.

    `fault` may be set to "drop" (it hangs up), "hang" (it never answers), "mute" (it acts and then
    hangs up), or a status, body and headers to give instead of any answer.
    """

    model = ""

    def __init__(self, password=None, channels=1, has_meter=True):
        self.password = password
        self.has_meter = has_meter
        self.fault = None
        # This has the path and query of each request.
        self.requests = []
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self.outlets = [Outlet(self._lock) for _ in range(channels)]
        self.outlet = self.outlets[0]
        self.on_switch = self.outlet.on_switch
        plug = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                plug._serve(self)

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def service_actions(self):
                for outlet in plug.outlets:
                    outlet.run_timer()

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    @property
    def is_on(self):
        return self.outlet.is_on

    @property
    def power_w(self):
        return self.outlet.power_w

    @power_w.setter
    def power_w(self, power_w):
        self.outlet.power_w = power_w

    def settings(self, **keys):
        return PlugSettings(**{"model": self.model, "url": self.url, **keys})

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, query, request):
        """Return the status, the body and the headers."""
        raise NotImplementedError

    def _serve(self, request):
        self.requests.append(request.path)
        fault = self.fault
        if fault == "hang":
            self._closed.wait(60)
        if fault in ("drop", "hang"):
            return
        url = urlsplit(request.path)
        with self._lock:
            is_replaced = fault not in (None, "mute")
            answer = (
                fault
                if is_replaced
                else self._answer(url.path, dict(parse_qsl(url.query)), request)
            )
        if fault == "mute":
            return
        status, body, headers = answer
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        try:
            request.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                request.send_header(name, value)
            request.end_headers()
            request.wfile.write(data)
        except ConnectionError:
            pass

    def _passes_basic(self, request):
        expected = "Basic " + base64.b64encode(f"admin:{self.password}".encode()).decode()
        return not self.password or request.headers["Authorization"] == expected


class Shelly(StandInPlug):
    """A Shelly of the second generation, with digest authentication by SHA-256."""

    model = "shelly"
    REALM = "shellyplusplugs-000000000000"

    def __init__(self, *arguments, **keys):
        self.nonce = secrets.token_hex(4)
        super().__init__(*arguments, **keys)

    def _answer(self, path, query, request):
        if path == "/shelly":
            return 200, {"id": self.REALM, "gen": 2, "auth_en": bool(self.password)}, {}
        if not path.startswith("/rpc/"):
            return NOT_FOUND
        if self.password and not self._passes_digest(request):
            fields = f'qop="auth", realm="{self.REALM}", nonce="{self.nonce}", algorithm=SHA-256'
            return 401, "", {"WWW-Authenticate": f"Digest {fields}"}
        channel = int(query["id"])
        if channel >= len(self.outlets):
            return 500, {"code": -105, "message": f"Argument 'id', value {channel} not found!"}, {}
        outlet = self.outlets[channel]
        if path == "/rpc/Switch.Set":
            was_on = outlet.is_on
            outlet.switch(json.loads(query["on"]), float(query.get("toggle_after", 0)))
            return 200, {"was_on": was_on}, {}
        if path != "/rpc/Switch.GetStatus":
            return NOT_FOUND
        status = {"id": channel, "source": "HTTP_in", "output": outlet.is_on}
        if self.has_meter:
            status["apower"] = round(outlet.power_w, 1)
            status["aenergy"] = {"total": int(outlet.energy_j / 3.6) / 1000}
        return 200, status, {}

    def _passes_digest(self, request):
        def digest(*parts):
            return hashlib.sha256(":".join(parts).encode()).hexdigest()

        scheme, _, rest = (request.headers["Authorization"] or "").partition(" ")
        if scheme != "Digest":
            return False
        given = parse_keqv_list(parse_http_list(rest))
        secret, target = digest("admin", self.REALM, self.password), digest("GET", request.path)
        expected = digest(secret, self.nonce, given["nc"], given["cnonce"], "auth", target)
        return given["response"] == expected


class ShellyGen1(StandInPlug):
    """A Shelly of the first generation, with basic authentication."""

    model = "shelly-gen1"

    def _answer(self, path, query, request):
        if path == "/shelly":
            return 200, {"type": "SHPLG-S", "auth": bool(self.password)}, {}
        if not self._passes_basic(request):
            return 401, "401 Unauthorized", {"WWW-Authenticate": 'Basic realm="shelly"'}
        if path == "/status":
            relays = [self._relay(outlet) for outlet in self.outlets]
            return 200, {"relays": relays, "meters": list(map(self._meter, self.outlets))}, {}
        match = re.fullmatch(r"/relay/(\d+)", path)
        if not match or int(match[1]) >= len(self.outlets):
            return NOT_FOUND
        outlet = self.outlets[int(match[1])]
        if "turn" in query:
            outlet.switch(query["turn"] == "on", float(query.get("timer", 0)))
        return 200, self._relay(outlet), {}

    def _relay(self, outlet):
        return {"ison": outlet.is_on, "has_timer": bool(outlet.timer), "source": "http"}

    def _meter(self, outlet):
        if not self.has_meter:
            return {"power": 0.0, "is_valid": True}
        watt_minutes = int(outlet.energy_j / 60)
        return {"power": round(outlet.power_w, 2), "is_valid": True, "total": watt_minutes}


class Tasmota(StandInPlug):
    """A Tasmota plug as shipped, with whole watts. Before 13.4 it had no `TimedPower`."""

    model = "tasmota"
    has_timed_power = True
    has_one_meter_for_all = False

    def _answer(self, path, query, request):
        if path != "/cm":
            return NOT_FOUND
        in_query = (query.get("user"), query.get("password")) == ("admin", self.password)
        if not (in_query or self._passes_basic(request)):
            return 401, {"WARNING": "Need user=<username>&password=<password>"}, {}
        name, index, value = re.fullmatch(r"([a-z]+)(\d*) ?(.*)", query["cmnd"].lower()).groups()
        return 200, self._run(name, int(index or 1), value), {}

    def _run(self, name, relay, value):
        if name == "status":
            return self._status(value)
        if name != "power" and not (name == "timedpower" and self.has_timed_power):
            return {"Command": "Unknown"}
        if relay > len(self.outlets):
            return {"Command": "Error"}
        outlet = self.outlets[relay - 1]
        if name == "power" and value:
            outlet.switch(value in ("1", "on"), keeps_timer=True)
        elif value:
            milliseconds, _, state = value.partition(",")
            outlet.switch(state not in ("0", "off"), int(milliseconds) / 1000)
        elif name == "timedpower":
            outlet.timer = None
            return {"TimedPower": "Done"}
        return self._state(relay)

    def _state(self, relay):
        key = f"POWER{relay}" if len(self.outlets) > 1 else "POWER"
        return {key: "ON" if self.outlets[relay - 1].is_on else "OFF"}

    def _status(self, number):
        if number == "11":
            states = [self._state(relay + 1) for relay in range(len(self.outlets))]
            return {"StatusSTS": {key: text for state in states for key, text in state.items()}}
        if number not in ("8", "10"):
            return {"Status": {"Module": 0, "DeviceName": "Tasmota"}}
        watts = [round(outlet.power_w) for outlet in self.outlets]
        energy = {
            "Total": round(sum(outlet.energy_j for outlet in self.outlets) / 3.6e6, 3),
            "Power": sum(watts) if len(watts) == 1 or self.has_one_meter_for_all else watts,
        }
        return {"StatusSNS": {"ENERGY": energy} if self.has_meter else {}}


STAND_INS = {plug.model: plug for plug in (Shelly, ShellyGen1, Tasmota)}
