"""Keeps a board's original settings on disk while it is leased.

The record is in the agent's state folder. A copy goes in a folder that every user of the machine
shares and a reboot empties, so that it is found whatever the next `--state-dir` or user is.
"""

import contextlib
import dataclasses
import json
import logging
import os
import pwd
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.agent.state_dir import is_real
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import load_record, replace_file, save_record
from joulepace.common.schema import FieldError
from joulepace.hal import cpufreq, linux
from joulepace.hal import cpufreq_limits as limits

log = logging.getLogger(__name__)

FORMAT = 1
FILE = "lease.json"

# By each cluster's lowest CPU.
SettingsByCluster = dict[str, dict[str, str]]

_SETTING = re.compile(r"scaling_(governor|setspeed|min_freq|max_freq)|[\w-]+/\w+|request_khz")


@dataclass(frozen=True)
class SettingsRecord:
    boot_id: str | None
    clusters: SettingsByCluster

    def __post_init__(self) -> None:
        # The keys become paths to write to.
        for cluster, saved in self.clusters.items():
            for key, value in saved.items():
                if not _SETTING.fullmatch(key):
                    raise FieldError("not a setting that joulepace saves", "clusters", cluster, key)
                if key.endswith(("_freq", "_khz")) and not value.isdecimal():
                    raise FieldError("not a frequency in kHz", "clusters", cluster, key)
            if (limits.MIN in saved) != (limits.MAX in saved):
                raise FieldError("has only one of the two limits", "clusters", cluster)


@dataclass(frozen=True)
class _Copy(SettingsRecord):
    # Where the record itself is.
    home: str


class SavedSettings:
    def __init__(
        self, path: Path, boot_id: str | None, shared: Sequence[Path] = (), root: Path = Path("/")
    ) -> None:
        self.path = path
        self._boot_id = boot_id
        self._shared = shared
        self._root = root
        # What a predecessor left elsewhere. It goes when our own record takes over.
        self._inherited: list[Path] = []

    @classmethod
    def of_machine(cls, root: Path, state_dir: Path) -> "SavedSettings":
        # A hardened service cannot write to the first, and some distributions keep it for root.
        shared = [root / "run/lock", *([Path("/dev/shm")] if is_real(root) else [])]
        return cls(state_dir / FILE, linux.boot_id(root), shared, root)

    def load(self) -> SettingsByCluster:
        """What is owed. After a reboot nothing is, and the user may have changed the settings."""
        # A copy is of the machine's last lease, and our own record may be of an earlier one.
        for path in self._copies():
            copy = self._read(path, _Copy)
            assert isinstance(copy, _Copy)
            if copy.boot_id == self._boot_id:
                self._inherited = [path, *self._home_of(copy)]
                return copy.clusters
        if not self.path.exists():
            return {}
        record = self._read(self.path, SettingsRecord)
        return record.clusters if record.boot_id == self._boot_id else {}

    def check_owner(self) -> None:
        """Another user's copy could not be removed, and would be obeyed again at every start."""
        for path in self._inherited[:1]:
            if os.geteuid() not in (0, path.stat().st_uid):
                raise JoulepaceError(
                    f"another user's agent was killed, and left this board's settings in {path}; "
                    "run `sudo joulepace restore`"
                )

    def store(self, owed: SettingsByCluster) -> None:
        """Raises `OSError` if the record cannot be written. The copy is a best effort."""
        if owed:
            save_record(self.path, SettingsRecord(self._boot_id, owed), FORMAT)
        elif self.path.exists():
            self.path.unlink()
        ours = [folder / f"joulepace-lease-{os.geteuid()}.json" for folder in self._shared]
        kept = self._write_copy(ours, owed) if owed else None
        for path in {*ours, *self._inherited} - {kept, self.path.resolve()}:
            with contextlib.suppress(OSError):
                path.unlink()
        self._inherited = []

    def _write_copy(self, paths: Sequence[Path], owed: SettingsByCluster) -> Path | None:
        copy = _Copy(self._boot_id, owed, str(self.path.resolve()))
        data = json.dumps({"format": FORMAT, **dataclasses.asdict(copy)}).encode()
        for path in paths:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, lambda file: file.write(data), mode=0o644)
                # Whatever the umask.
                path.chmod(0o644)
                return path
        if paths:
            log.warning("cannot write %s, so keep --state-dir the same after a crash", paths[0])
        return None

    def _copies(self) -> Iterator[Path]:
        for folder in self._shared:
            for path in sorted(folder.glob("joulepace-lease-*.json")):
                # Anyone can put a file there.
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and self._may_steer(status.st_uid):
                    yield path

    def _may_steer(self, uid: int) -> bool:
        if uid in (0, os.geteuid()):
            return True
        try:
            user = pwd.getpwuid(uid)
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
        except KeyError:
            groups = []
        for cluster in cpufreq.find_clusters(self._root)[:1]:
            for name in (cpufreq.GOVERNOR, limits.MAX):
                with contextlib.suppress(OSError):
                    file = (cluster.folder / name).stat()
                    bits = stat.S_IWOTH | (stat.S_IWGRP if file.st_gid in groups else 0)
                    if file.st_uid == uid or file.st_mode & bits:
                        return True
        return False

    @staticmethod
    def _home_of(copy: _Copy) -> list[Path]:
        home = Path(copy.home)
        with contextlib.suppress(InputError, OSError):
            if home.name == FILE and home.is_file():
                is_same = load_record(home, SettingsRecord, FORMAT).clusters == copy.clusters
                return [home] if is_same else []
        return []

    @staticmethod
    def _read(path: Path, cls: type[SettingsRecord]) -> SettingsRecord:
        try:
            return load_record(path, cls, FORMAT)
        except InputError as error:
            # Going on would save our own leftovers as the user's settings.
            raise InputError(
                f"{error}. It holds this board's original settings: "
                "failing that, reboot or set the governors by hand, and delete it"
            ) from None
