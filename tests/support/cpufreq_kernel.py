"""Imitates what a kernel does with writes to a cpufreq policy, which plain files cannot show."""

from joulepace.hal import sysfs
from joulepace.hal.sysfs import HardwareError

from support.sysfs import put

MIN, MAX = "scaling_min_freq", "scaling_max_freq"


class Kernel:
    """Intercepts the reads and writes of one policy's files.

    An `old` kernel refuses a minimum above the maximum. A new one applies limits `lag` reads late.
    """

    def __init__(self, monkeypatch, folder, governors, old=False, lag=0):
        self.folder = folder
        self.requests = {name: sysfs.read_int(folder / name) for name in (MIN, MAX)}
        self.cap_khz = 10**8
        self.refused = set()
        self.writes = []
        self._governors = governors
        self._old = old
        self._lag = lag
        self._stale_reads = 0
        self._real_write, self._real_read = sysfs.write, sysfs.read_text
        monkeypatch.setattr(sysfs, "write", self._write)
        monkeypatch.setattr(sysfs, "read_text", self._read)

    @property
    def limits_khz(self):
        high_khz = min(self.requests[MAX], self.cap_khz)
        return min(self.requests[MIN], high_khz), high_khz

    def set(self, low_khz=None, high_khz=None, cap_khz=None):
        """Change the limits as another program would, or the cap as the thermal code would."""
        self.requests = {MIN: low_khz or self.requests[MIN], MAX: high_khz or self.requests[MAX]}
        self.cap_khz = cap_khz or self.cap_khz
        self._show()

    def _show(self):
        for name, freq_khz in zip((MIN, MAX), self.limits_khz, strict=True):
            put(self.folder / name, freq_khz)

    def _read(self, path):
        if path.name in (MIN, MAX) and self._stale_reads:
            self._stale_reads -= 1
            if not self._stale_reads:
                self._show()
        return self._real_read(path)

    def _write(self, path, value):
        if path.parent != self.folder:
            return self._real_write(path, value)
        self.writes.append((path.name, value))
        is_crossed = (path.name == MIN and int(value) > self.limits_khz[1]) or (
            path.name == MAX and int(value) < self.requests[MIN]
        )
        is_unknown = path.name == "scaling_governor" and value not in self._governors
        if is_unknown or (self._old and is_crossed) or path.name in self.refused:
            raise HardwareError(f"cannot write {value} to {path}: Invalid argument")
        if path.name not in self.requests:
            return self._real_write(path, value)
        self.requests[path.name] = int(value)
        self._stale_reads = self._lag
        return None if self._lag else self._show()
