"""The part of deploy that runs on a host. It is sent over SSH, and needs only Python itself.

It decides nothing. Each line of its input is a JSON request that names one of `Actions`, and is
answered by one line. So no name or path ever passes through a shell.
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
MARK = "@joulepace "
STOP_S = 20
LOG_LINES = 6
# Of the record of a launched process.
FORMAT = 1

_MAKE_KEY = """
import pathlib, sys
code, folder, name, controller = sys.argv[1:]
sys.path.insert(0, code)
from joulepace.wire.keys import create_agent_key
print(create_agent_key(pathlib.Path(folder), name, controller).public)
"""


class StepError(Exception):
    pass


def _call(words: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, input=text, capture_output=True, text=True, errors="replace")


def _tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-LOG_LINES:])


def _text(path: str | Path) -> str | None:
    try:
        return Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return None


def _started(pid: int) -> str | None:
    """Tells a process from a later one that has its number. None if it has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        if fields[0] != "Z":
            return f"{_text('/proc/sys/kernel/random/boot_id')} {fields[19]}"
    return None


def _process(record: str) -> dict[str, Any]:
    """What `launch` has noted, if anything. A wrong number in it would name another process."""
    if (text := _text(record)) is None:
        return {}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        noted: dict[str, Any] = json.loads(text)
        if noted["format"] == FORMAT and noted["pid"] > 0 and noted["after"]:
            return noted
    raise StepError(f"{record} is damaged or newer; stop the agent by hand, and delete that file")


def _lacks(need: str) -> bool:
    kind, _, name = need.partition(":")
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


class Actions:
    def lock(self, folder: str) -> None:
        """Until we end. The lock is on a folder, so that it leaves nothing behind."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StepError("another deploy is at work on this host; wait for it") from None

    def survey(self, needs: list[str], files: list[str], code: str, key: str) -> dict[str, Any]:
        """Changes nothing."""
        cpufreq = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cpufreq/scaling_governor")
        return {
            "suffix": sysconfig.get_config_var("EXT_SUFFIX"),
            "libc": platform.libc_ver()[1],
            "include": sysconfig.get_path("include"),
            "has_systemd": Path("/run/systemd/system").is_dir(),
            "missing": [each for each in needs if _lacks(each)],
            "files": {each: text for each in files if (text := _text(each)) is not None},
            "code": {
                str(path.relative_to(code)): hashlib.sha256(path.read_bytes()).hexdigest()
                for path in Path(code).rglob("*")
                if path.is_file() and path.suffix != ".pyc"
            },
            "key": _public_part(Path(key)),
            "governor_files": sorted({str(each.resolve()) for each in cpufreq}),
        }

    def run(self, words: list[str], text: str = "") -> str:
        done = _call(words, text)
        if done.returncode:
            said = _tail(done.stderr or done.stdout)
            raise StepError(f"{words[0]} ended with status {done.returncode}:\n{said}")
        return done.stdout.strip()

    def succeeds(self, words: list[str], text: str = "") -> bool:
        return _call(words, text).returncode == 0

    def write(self, path: str, text: str, mode: int) -> None:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.draft")
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)

    def remove(self, paths: list[str], empty_up_to: str | None = None) -> None:
        """With `empty_up_to`, also the folders below that one which this leaves empty."""
        for path in map(Path, paths):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
            for parent in path.parents:
                if empty_up_to and Path(empty_up_to) in parent.parents:
                    with contextlib.suppress(OSError):
                        parent.rmdir()

    def forbid(self, path: str, problem: str) -> None:
        if Path(path).exists():
            raise StepError(problem)

    def unpack(self, folder: str, archive: str, copies: dict[str, str]) -> None:
        self.remove([folder])
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))) as files:
            files.extractall(folder)
        for source, target in copies.items():
            shutil.copy(source, target)

    def swap(self, new: str, current: str, old: str) -> None:
        # Boards lose power, and a rename can reach the card before the files do.
        _call(["sync", "--file-system", new])
        self.remove([old])
        with contextlib.suppress(FileNotFoundError):
            Path(current).rename(old)
        Path(new).rename(current)

    def make_key(
        self, code: str, folder: str, name: str, controller: str, owner: str | None
    ) -> str:
        """Returns the public half. The secret one never leaves this host."""
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=Path(folder).parent) as scratch:
            draft = Path(scratch, "keys")
            words = [sys.executable, "-I", "-c", _MAKE_KEY, code, str(draft), name, controller]
            public = self.run(words)
            if owner:
                for path in (*draft.iterdir(), draft):
                    shutil.chown(path, owner, owner)
            self.swap(str(draft), folder, f"{scratch}/old")
        return public

    def launch(self, commands: str, record: str, log: str) -> None:
        """Under a prefix, in place of systemd. `commands` is a file, as a unit would be."""
        _, _, listed = Path(commands).read_text().partition("\n")
        words, after = json.loads(listed)
        Path(log).parent.mkdir(parents=True, exist_ok=True)
        with Path(log).open("a") as output:
            pid = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            ).pid
        noted = {"format": FORMAT, "pid": pid, "started": _started(pid), "after": after}
        self.write(record, json.dumps(noted), 0o600)

    def is_launched(self, record: str) -> bool:
        noted = _process(record)
        return bool(noted.get("started")) and _started(noted["pid"]) == noted["started"]

    def halt(self, record: str) -> None:
        noted = _process(record)
        with contextlib.suppress(ProcessLookupError):
            if self.is_launched(record):
                os.kill(noted["pid"], signal.SIGTERM)
                for _ in range(STOP_S * 20):
                    if not self.is_launched(record):
                        break
                    time.sleep(0.05)
                else:
                    os.kill(noted["pid"], signal.SIGKILL)
        if noted:
            # A lease that this cannot settle stays on disk, for the next agent.
            _call(noted["after"])
            self.remove([record])

    def tail(self, path: str) -> str:
        return _tail(_text(path) or "")


def answer(**fields: object) -> None:
    print(f"\n{MARK}{json.dumps(fields)}", flush=True)


def main() -> None:
    os.umask(0o022)
    os.chdir("/")
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    os.environ |= {"DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C.UTF-8"}
    answer(result=None)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer(result=getattr(Actions(), request["action"])(**request["arguments"]))
        except (StepError, OSError, LookupError, ValueError) as error:
            answer(problem=str(error))


if __name__ == "__main__":
    main()
