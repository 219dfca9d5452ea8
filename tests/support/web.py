"""The status page's server before a made-up fleet, and a browser to look at it."""

import contextlib
import http.client
import math
import threading
import time
from collections import Counter
from random import Random

from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver

from joulepace.controller.config import Config, ServiceConfig
from joulepace.controller.fleet import Fleet
from joulepace.controller.governor.traffic import Sample, Traffic
from joulepace.controller.service import Service
from joulepace.controller.snapshot import Snapshot
from joulepace.controller.snapshot_requests import SnapshotRequests
from joulepace.controller.sources.haproxy.source import HaproxySettings
from joulepace.controller.web.app import serve_site
from joulepace.sim.testbed.processes import free_port
from joulepace.wire.agent_messages import ClusterInfo, Hello, Report
from joulepace.wire.status import Status

from support.processes import program_or_skip

FREQS_KHZ = tuple(range(600_000, 2_000_001, 200_000))
CLUSTERS = (
    ClusterInfo("a7", (0, 1, 2, 3), (200_000, 1_400_000), None),
    ClusterInfo("a15", (4, 5, 6, 7), FREQS_KHZ, FREQS_KHZ),
)
# Markup, and all that ends a label's value.
AWKWARD = '<img src=x><b>bold</b> & "quoted" \\ {a="b"}'


def get(port, path, method="GET", **headers):
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with contextlib.closing(link):
        link.request(method, path, headers=headers)
        response = link.getresponse()
        response.text = response.read().decode()
        return response


def samples(text):
    """By the name without its prefix, and the labels' values in the order of their names."""
    return {
        (each.name.removeprefix("joulepace_"), *dict(sorted(each.labels.items())).values()): (
            each.value
        )
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


class Scene:
    """The controller's own services and store, on boards whose readings come from a formula."""

    def __init__(self, store):
        self.fleet = Fleet([], store.load_ledger())
        self.services = []
        self.now_s = 0.0
        self._store = store
        self._rng = Random(1)

    def node(self, name, board="odroid-xu4", workers=0, **readings):
        hello = Hello(name, "seat", "run", board, "modelled", CLUSTERS, workers)
        node = self.fleet.greet(name.encode(), hello, self.now_s)
        self.report(node, **readings)
        return node

    def report(self, node, freq_khz=2_000_000, busy=0.1, **readings):
        power_w = 0.8 + (0.3 + 5 * busy) * (freq_khz / 2e6) ** 3
        usual = {
            "power_w": power_w,
            "energy_j": ((node.report and node.report.energy_j) or 0) + 2 * power_w,
            "gap_s": 0.0,
            "rails": (),
            "freqs_khz": (1_400_000, freq_khz),
            "utilisation": (0.02, busy),
            "temperature_c": 40 + 6 * power_w,
            "leased": bool(node.orders),
            "problems": (),
        }
        self.fleet.record(node, Report(**{**usual, **readings}), self.now_s)

    def service(self, name, policy, nodes, users, end_unix_s):
        """Run one interval for each number of users."""
        names, source = tuple(node.name for node in nodes), HaproxySettings("s", "f", "b")
        config = ServiceConfig(name=name, target_ms=80, policy=policy, nodes=names, haproxy=source)
        service = Service(config, nodes, self._store, Random(0), watch_only=False)
        self.services.append(service)
        for at in range(10 * len(users) + bool(users)):
            count, freq_khz = users[max(at - 1, 0) // 10], service.freq_khz or 2_000_000
            work_ms = 18 * (2e6 / freq_khz) ** 0.8
            busy = min(count * work_ms / 1200, 0.95)
            latency_ms = work_ms * (1 + busy**2 / (1 - busy) / 2) * self._rng.gauss(1, 0.04)
            for node in nodes:
                node.orders = service.orders_for(node)
                self.report(node, freq_khz, busy)
                self.now_s += 1 / len(nodes)
                self.report(node, freq_khz, busy)
            self.now_s = math.floor(self.now_s / 2 + 0.01) * 2 + 2
            for node in nodes:
                self.report(node, freq_khz, busy)
            requests = 7 * count * len(nodes)
            sample = Sample(count, 0, requests, Traffic(Counter({round(latency_ms): requests})))
            service.on_sample(sample, self.now_s, end_unix_s - 20 * len(users) + 2 * at)
        return service

    def snapshot(self, runs=()):
        self._store.save_ledger(ledger := self.fleet.ledger)
        owner = {node.name: each.config.name for each in self.services for node in each.nodes}
        nodes = tuple(
            node.status(owner.get(name), ledger) for name, node in self.fleet.nodes.items()
        )
        status = Status(nodes, tuple(each.status() for each in self.services), {}, (), runs)
        details = {each.config.name: each.detail() for each in self.services}
        return Snapshot(time.time(), status, details, ledger.saved_totals_j())


class Stage:
    """Serves `snapshot`, from a thread that stands in for the control loop."""

    def __init__(self, state, snapshot, services=(), **keys):
        self.port, self.snapshot, self.taken = free_port(), snapshot, 0
        self.url = f"http://127.0.0.1:{self.port}/"
        self.clock_s = 0.0
        self.is_stalled = False
        self._wake, self._stop = threading.Event(), threading.Event()
        self._hatch = SnapshotRequests(self._wake.set, lambda: self.clock_s)
        configs = tuple(each.config for each in services)
        config = Config(state=str(state), http=f"127.0.0.1:{self.port}", service=configs, **keys)
        self._site = serve_site(config, self._hatch)
        self._stack = contextlib.ExitStack()
        self.close = self._stack.close
        self._thread = threading.Thread(target=self._attend, daemon=True)

    def __enter__(self):
        self._stack.enter_context(self._site)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.close()
        self._stop.set()
        self._thread.join()

    def _attend(self):
        while not self._stop.is_set():
            self._wake.wait(0.05)
            self._wake.clear()
            if not self.is_stalled:
                self._hatch.attend(self._take)

    def _take(self):
        self.taken += 1
        if isinstance(self.snapshot, Exception):
            raise self.snapshot
        return self.snapshot


@contextlib.contextmanager
def chromium(folder):
    options = webdriver.ChromeOptions()
    options.binary_location = program_or_skip("chromium")
    # Root has no sandbox. The rest keeps the browser from calling any other host.
    flags = "headless=new no-sandbox disable-gpu disable-dev-shm-usage no-proxy-server"
    flags += " disable-background-networking disable-component-update window-size=1280,900"
    for flag in [*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={folder}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(program_or_skip("chromedriver", "chromium-driver"))
    with webdriver.Chrome(options, service) as browser:
        yield browser


def resize(browser, width, height=900):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
