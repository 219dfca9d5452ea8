"""A rack of boards with real agents, which take load, halt, lose their power and boot."""

import contextlib
import json
import signal
import sys
import threading
import time
from pathlib import Path

from joulepace.sim.testbed.mock_fleet import big_cluster

from support.plugs import STAND_INS
from support.processes import eventually
from support.sysfs import RAILS_UW, Tree

TOP_KHZ = 2_000_000
HALTED_W = 1.2
STEP_S = 0.02
# No latency that a busy machine causes comes near this target.
LOOSE_MS = 60_000


def service(site, name="blog", nodes=("*",), keys="", target_ms=LOOSE_MS):
    """Return a `[[service]]` table. Shorter intervals would keep a small machine too busy."""
    return site.service(nodes, name, "model", keys, target_ms, interval_s=0.5)


def _recording(word, status=0):
    return json.dumps(["sh", "-c", f"echo {word} >> {{node}}.power; exit {status}"])


def parking(keys="", power_off=False, wake=False, off_status=0):
    """Return a `[service.parking]` table, perhaps with commands that the rack's boards obey."""
    text = f"[service.parking]\n{keys}\n"
    text += f"power_off = {_recording('off', off_status)}\n" if power_off else ""
    return text + (f"wake = {_recording('on')}\n" if wake else "")


def budget(max_w, nodes=("*",)):
    """Return a `[[budget]]` table, whose file `Rack.allow` writes."""
    keys = f'name = "site"\nnodes = {list(nodes)}\nmax_w = {max_w}\nmax_w_file = "battery.txt"'
    return f"[[budget]]\n{keys}\n"


class Board:
    """A mock board. Its agent runs, and its server is healthy, for as long as it is up."""

    def __init__(self, launcher, name, flags, make="odroid-xu3", plug=None, cost_s=0.001):
        self.name = name
        self.state_dir = launcher.folder / name
        # This share of its fast cores is kept busy, and each request adds `cost_s` at full speed.
        self.busy_share = 0.0
        self.cost_s = cost_s
        self.can_boot = True
        self.agent = None
        # The plug was cut this often while the agent ran.
        self.unclean_cuts = 0
        self.plug = STAND_INS[plug]() if plug else None
        self._launcher = launcher
        self._flags = [*flags, *self._open_hardware(make)]
        self._obeyed = self._switches_seen = 0
        self._is_halting = False
        self._boot()

    @property
    def commands(self):
        """Return the power commands that have run for it, each as "off" or "on"."""
        path = self._launcher.folder / f"{self.name}.power"
        return path.read_text().split() if path.exists() else []

    @property
    def is_up(self):
        return self.agent.poll() is None

    @property
    def freq_khz(self):
        return self.cluster.current_khz()

    @property
    def node_table(self):
        plug = f'model = "{self.plug.model}", url = "{self.plug.url}"'
        return f'[[node]]\nname = "{self.name}"\nplug = {{ {plug} }}\n'

    def serve(self):
        self.cluster.add_work(self.cost_s * self.cluster.freqs_khz[-1] / self.freq_khz)

    def step(self, span_s):
        """Let time pass: do the work, obey the commands, and follow the plug."""
        self._work(span_s)
        for command in self.commands[self._obeyed :]:
            if command == "on" and self._is_halting and self.is_up:
                break
            self._obeyed += 1
            if command == "off":
                self._is_halting = True
                self.agent.terminate()
            elif not self.is_up:
                self._boot()
        if self.plug:
            self._follow_plug()
        if self._is_waiting_to_boot:
            self._boot()

    def _open_hardware(self, make):
        self.cluster = big_cluster(self.state_dir, make)
        self.cluster.add_work(0.0)
        self.cluster.set_runnable(0)
        return ["--mock", make]

    def _work(self, span_s):
        self.cluster.add_work(self.busy_share * len(self.cluster.cpus) * span_s)

    def _follow_plug(self):
        for is_on in self.plug.outlet.switches[self._switches_seen :]:
            self._switches_seen += 1
            if is_on:
                self._boot()
                continue
            self._is_waiting_to_boot = False
            if self.is_up:
                self.unclean_cuts += 1
                self.agent.kill()
                self.agent.wait()
        busy_w = 6 * self.busy_share * (self.freq_khz / TOP_KHZ) ** 2
        self.plug.power_w = 4 + busy_w if self.is_up else HALTED_W

    def _boot(self):
        self._is_waiting_to_boot = not self.can_boot
        if self.can_boot:
            self._is_halting = False
            self.agent = self._launcher.agent(self.name, *self._flags)


class FileBoard(Board):
    """An XU3 as a tree of kernel files, with sensors and with a cgroup for each of `cores`."""

    @property
    def freq_khz(self):
        return int(self.tree.read(4, "scaling_cur_freq"))

    def serve(self):
        pass

    def _open_hardware(self, make):
        self.tree = Tree(self._launcher.folder / f"{self.name}-root", runnable=1)
        self.has_sensor = True
        # Each cgroup keeps this many cores busy.
        self.cores = {}
        self._used_s = {}
        self._pending_s = 0.0
        return ["--root", self.tree.root]

    def _work(self, span_s):
        # The kernel counts in hundredths of a second, so shorter steps would be rounded away.
        self._pending_s += span_s
        if self._pending_s < 0.1:
            return
        span_s, self._pending_s = self._pending_s, 0.0
        with contextlib.suppress(ValueError):
            self.tree.run(span_s, self.busy_share)
        for name, cores in self.cores.items():
            self._used_s[name] = self._used_s.get(name, 0.0) + cores * span_s
            path = self.tree.root / "sys/fs/cgroup" / name / "cpu.stat"
            path.parent.mkdir(parents=True, exist_ok=True)
            _overwrite(path, f"usage_usec {round(self._used_s[name] * 1e6):020}\n")
        power_w = 0.3 + 5 * self.busy_share * (self.freq_khz / TOP_KHZ) ** 2
        sensor = self.tree.root / f"sys/class/hwmon/hwmon{list(RAILS_UW).index('0040')}"
        text = str(round(power_w * 1e6)) if self.has_sensor else "error"
        _overwrite(sensor / "power1_input", f"{text:0>9}\n")


def _overwrite(path, text):
    """Write over a file's text of the same length, so that a reader never finds it empty."""
    with path.open("r+" if path.exists() else "w") as file:
        file.write(text)


class Rack:
    """The rack keeps its boards going on a thread, and starts their site and their controller."""

    def __init__(self, launcher, open_site):
        self.boards = {}
        self.controller = None
        self._launcher = launcher
        self._open_site = open_site
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def __getitem__(self, name):
        return self.boards[name]

    def add(self, name, *flags, kind=Board, busy_share=0.0, **options):
        board = kind(self._launcher, name, flags, **options)
        board.busy_share = busy_share
        self.boards = {**self.boards, name: board}
        return board

    def up(self):
        """Return the names of the boards that are running."""
        return [name for name, board in self.boards.items() if board.is_up]

    def open_site(self, names=("blog",), **options):
        """Put the boards behind HAProxy, and keep each of the sites busy."""
        site = self._open_site(
            names=names,
            servers=list(self.boards),
            is_up=lambda server: self[server].is_up,
            on_request=lambda server: self[server].serve(),
            **options,
        )
        for name in names:
            site.keep_busy(name, users=1)
        return site

    def start(self, text, timeouts=None):
        """Start a controller that switches plugs within seconds."""
        script = Path(__file__).with_name("quick_controller.py")
        program = [sys.executable, "-P", script]
        self.controller = self._launcher.controller(text, timeouts=timeouts, program=program)

    def reload(self, text):
        """Have the controller take another configuration, and wait until it has."""
        before = self.controller.output().count("reloaded the configuration")
        self._launcher.configure(text)
        self.controller.send_signal(signal.SIGHUP)
        eventually(lambda: self.controller.output().count("reloaded the configuration") > before)

    def stop(self):
        self.controller.terminate()
        assert self.controller.wait(90) == 0
        assert "Traceback" not in self.controller.output()
        assert "report this bug" not in self.controller.output()

    def kill(self):
        self.controller.kill()
        self.controller.wait()

    def allow(self, text):
        """Write the budget's `max_w_file`."""
        (self._launcher.folder / "battery.txt").write_text(f"{text}\n")

    def close(self):
        self._stop.set()
        self._thread.join()
        for board in self.boards.values():
            if board.plug:
                board.plug.close()

    def _run(self):
        before_s = time.monotonic()
        while not self._stop.wait(STEP_S):
            now_s = time.monotonic()
            for board in self.boards.values():
                board.step(now_s - before_s)
            before_s = now_s
