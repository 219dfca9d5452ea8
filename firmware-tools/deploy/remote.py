"""Carries out deploy's actions on a host. It is sent over SSH, and needs only Python itself.

It decides nothing. Each line of its input is a JSON request that names a method of `ActionRunner`,
and is answered by one line. So no name or path ever passes through a shell.
"""

import base64
import contextlib
import fcntl
import hashlib
import importlib.util
import io
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

# Login scripts may print too, so each answer starts with this.
ANSWER_PREFIX = "@joulepace "
STOP_TIMEOUT_S = 20
STOP_POLL_S = 0.05
LOG_LINES = 6
# This is the format of the file that identifies an agent that runs under a prefix.
PROCESS_RECORD_FORMAT = 1

_MAKE_KEY = """
import pathlib, sys
code, folder, name, controller = sys.argv[1:]
sys.path.insert(0, code)
from joulepace.wire.keys import create_agent_key
print(create_agent_key(pathlib.Path(folder), name, controller).public)
"""


class ActionError(Exception):
    """Reports that an action has failed, in words for the user."""


def _call(command: list[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")


def _tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-LOG_LINES:])


def _read_if_exists(path: str | Path) -> str | None:
    try:
        return Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return None


def _start_time(pid: int) -> str | None:
    """Return what tells a process from a later one with its number, or None if it has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        if fields[0] != "Z":
            boot_id = _read_if_exists("/proc/sys/kernel/random/boot_id")
            return f"{boot_id} {fields[19]}"
    return None


def _read_process_record(record: str) -> dict[str, Any]:
    """Return what `launch` has recorded, which is empty if no agent was launched."""
    text = _read_if_exists(record)
    if text is None:
        return {}
    # It is checked, since a wrong number in it would name another process.
    with contextlib.suppress(ValueError, KeyError, TypeError):
        process: dict[str, Any] = json.loads(text)
        if process["format"] == PROCESS_RECORD_FORMAT and process["pid"] > 0 and process["after"]:
            return process
    raise ActionError(f"{record} is damaged or newer; stop the agent by hand, and delete that file")


def _is_missing(requirement: str) -> bool:
    kind, _, name = requirement.partition(":")
    if kind == "module":
        return importlib.util.find_spec(name) is None
    if kind == "header":
        return not Path(sysconfig.get_path("include"), name).exists()
    return shutil.which(name) is None


def _public_part(path: Path) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        key = json.loads(path.read_text())
        return {name: key[name] for name in ("name", "public", "controller")}
    return None


class ActionRunner:
    """Has one method for each kind of action. Arguments and results travel as JSON."""

    def lock(self, folder: str) -> None:
        """Keep other deploys off this host until this process ends."""
        # The lock is on a folder, so that it leaves no file behind.
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ActionError("another deploy is at work on this host; wait for it") from None

    def gather_facts(
        self, requirements: list[str], files: list[str], code: str, key: str
    ) -> dict[str, Any]:
        """Return the fields of `HostFacts` that need no service manager, and change nothing."""
        cpufreq = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cpufreq/scaling_governor")
        texts = {path: _read_if_exists(path) for path in files}
        return {
            "extension_suffix": sysconfig.get_config_var("EXT_SUFFIX"),
            "libc": platform.libc_ver()[1],
            "include": sysconfig.get_path("include"),
            "has_systemd": Path("/run/systemd/system").is_dir(),
            "missing": [name for name in requirements if _is_missing(name)],
            "files": {path: text for path, text in texts.items() if text is not None},
            "code": {
                str(path.relative_to(code)): hashlib.sha256(path.read_bytes()).hexdigest()
                for path in Path(code).rglob("*")
                if path.is_file() and path.suffix != ".pyc"
            },
            "key": _public_part(Path(key)),
            "governor_files": sorted({str(path.resolve()) for path in cpufreq}),
        }

    def run(self, command: list[str], stdin: str = "") -> str:
        """Run a command and return its output. If it fails, so does the action."""
        done = _call(command, stdin)
        if done.returncode:
            output = _tail(done.stderr or done.stdout)
            raise ActionError(f"{command[0]} ended with status {done.returncode}:\n{output}")
        return done.stdout.strip()

    def succeeds(self, command: list[str], stdin: str = "") -> bool:
        """Run a command, and return whether it succeeded."""
        return _call(command, stdin).returncode == 0

    def write(self, path: str, text: str, mode: int) -> None:
        """Write a file so that a power cut leaves either the old one or the new one."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name}.draft")
        with temporary.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(target)

    def remove(self, paths: list[str], empty_up_to: str | None = None) -> None:
        """Remove files or folders, and those parents below `empty_up_to` that become empty."""
        for path in map(Path, paths):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
            for parent in path.parents:
                if empty_up_to and Path(empty_up_to) in parent.parents:
                    with contextlib.suppress(OSError):
                        parent.rmdir()

    def require_absent(self, path: str, problem: str) -> None:
        """Fail with the message `problem` if `path` exists."""
        if Path(path).exists():
            raise ActionError(problem)

    def unpack(self, folder: str, archive: str, copies: dict[str, str]) -> None:
        """Replace `folder` with the contents of a zip file in Base64, and then copy files."""
        self.remove([folder])
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))) as files:
            files.extractall(folder)
        for source, target in copies.items():
            shutil.copy(source, target)

    def swap(self, new: str, current: str, old: str) -> None:
        """Rename the folder `current` to `old`, and `new` to `current`."""
        # Boards lose power, and a rename can reach the card before the files do.
        _call(["sync", "--file-system", new])
        self.remove([old])
        with contextlib.suppress(FileNotFoundError):
            Path(current).rename(old)
        Path(new).rename(current)

    def make_key(
        self, code: str, folder: str, name: str, controller: str, owner: str | None
    ) -> str:
        """Make the agent's key, and return its public half. The secret half stays on this host."""
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=Path(folder).parent) as scratch:
            temporary = Path(scratch, "keys")
            arguments = [code, str(temporary), name, controller]
            public = self.run([sys.executable, "-I", "-c", _MAKE_KEY, *arguments])
            if owner:
                for path in (*temporary.iterdir(), temporary):
                    shutil.chown(path, owner, owner)
            self.swap(str(temporary), folder, f"{scratch}/old")
        return public

    def launch(self, commands: str, record: str, log: str) -> None:
        """Start the agent under a prefix, from the file `commands`, which stands for a unit."""
        _, _, listed = Path(commands).read_text().partition("\n")
        command, restore_command = json.loads(listed)
        Path(log).parent.mkdir(parents=True, exist_ok=True)
        with Path(log).open("a") as output:
            pid = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            ).pid
        process = {
            "format": PROCESS_RECORD_FORMAT,
            "pid": pid,
            "started": _start_time(pid),
            "after": restore_command,
        }
        self.write(record, json.dumps(process), 0o600)

    def is_launched(self, record: str) -> bool:
        """Return whether the agent that `launch` started is still running."""
        process = _read_process_record(record)
        return bool(process.get("started")) and _start_time(process["pid"]) == process["started"]

    def terminate(self, record: str) -> None:
        """Stop the agent that `launch` started, and restore the board's settings."""
        process = _read_process_record(record)
        with contextlib.suppress(ProcessLookupError):
            if self.is_launched(record):
                os.kill(process["pid"], signal.SIGTERM)
                for _ in range(round(STOP_TIMEOUT_S / STOP_POLL_S)):
                    if not self.is_launched(record):
                        break
                    time.sleep(STOP_POLL_S)
                else:
                    os.kill(process["pid"], signal.SIGKILL)
        if process:
            # Settings that this cannot restore stay on disk, for the next agent.
            _call(process["after"])
            self.remove([record])

    def tail(self, path: str) -> str:
        """Return the last lines of a file."""
        return _tail(_read_if_exists(path) or "")


def _answer(**fields: object) -> None:
    print(f"\n{ANSWER_PREFIX}{json.dumps(fields)}", flush=True)


def main() -> None:
    """Answer requests until the input ends."""
    os.umask(0o022)
    os.chdir("/")
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    os.environ |= {"DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C.UTF-8"}
    _answer(result=None)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            _answer(result=getattr(ActionRunner(), request["method"])(**request["arguments"]))
        except (ActionError, OSError, LookupError, ValueError) as error:
            _answer(problem=str(error))


if __name__ == "__main__":
    main()
