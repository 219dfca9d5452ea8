"""Connects to a host through the system's `ssh`, and runs `remote.py` there."""

import contextlib
import json
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from joulepace.common.errors import JoulepaceError
from joulepace.firmware_tools.deploy import remote
from joulepace.firmware_tools.deploy.actions import Action
from joulepace.firmware_tools.deploy.inventory import Host

LOGIN_TIMEOUT_S = 120
# Installing a compiler on a slow card takes many minutes.
ACTION_TIMEOUT_S = 3600
EXIT_WAIT_S = 5

# All else comes from the user's own configuration, the checking of host keys above all.
_OPTIONS = (
    # Many connections cannot share one terminal for their questions.
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
# $1 is Python, $2 says whether root is needed. The first line of input is a password, or empty.
# It is one line without `!`, which any login shell passes on unchanged.
_START_SCRIPT = (
    "IFS= read -r password; "
    '"$1" -c "import sys; sys.exit(sys.version_info < (3, 11))" </dev/null || '
    '{ echo "no Python 3.11 at $1" >&2; exit 1; }; '
    'root=$2; set -- "$1" -I -X utf8 -c "import json; exec(json.loads(input()))"; '
    'if [ "$root" = no ] || [ "$(id -u)" = 0 ]; then exec "$@"; fi; '
    '[ -z "$password" ] || { printf %s "$password"; echo; } | sudo -S -p "" -v || exit; '
    'sudo -n "$@"; exit'
)

# The keys are looked for in ssh's error output, and the first that is found gives the remedy.
_REMEDIES = {
    "IDENTIFICATION HAS CHANGED": "its host key has changed; if you know why, see `ssh-keygen -R`",
    "Host key verification": "run `ssh {0}` once, to check and accept its host key",
    "Permission denied (": "deploy logs in with a key; run `ssh-copy-id {0}`",
    "no Python 3.11": "install python3 on Debian 12, Ubuntu 24.04 or later, or set `python`",
    "password is required": "pass --ask-sudo-password, or log in as root",
    "incorrect password": "that was not its password for sudo",
    "sudo": "deploy needs root there: log in as root, or as a user who may use sudo",
    "": "check that `ssh {0}` works",
}


class HostError(JoulepaceError):
    """Reports that one host has failed. Deploy goes on with the others."""


class SshConnection:
    """Runs actions on one host, over a single `ssh` process."""

    def __init__(self, host: Host, ssh_config: str | None) -> None:
        self._destination = host.destination
        self._has_timed_out = False
        needs_root = "no" if host.prefix else "yes"
        start = ["sh", "-c", _START_SCRIPT, "sh", host.interpreter, needs_root]
        # A ControlPersist master would hold a pipe open for ever, so this is a file.
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [
                *("ssh", "-T", *(["-F", ssh_config] if ssh_config else [])),
                *(f"-o{option}" for option in _OPTIONS),
                *("--", host.destination, shlex.join(start)),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            encoding="utf-8",
            errors="replace",
        )

    def log_in(self, sudo_password: str) -> None:
        """Become root if that is needed, and start `remote.py`."""
        program = json.dumps(Path(remote.__file__).read_text())
        self._exchange(f"{sudo_password}\n{program}", LOGIN_TIMEOUT_S)

    def call(self, action: Action) -> Any:
        """Run an action on the host and return its result, or raise `HostError`."""
        request = {"method": action.method, "arguments": action.arguments}
        return self._exchange(json.dumps(request), ACTION_TIMEOUT_S)

    def abort(self) -> None:
        """Kill the connection. Any thread may call this."""
        self._process.kill()

    def close(self) -> None:
        """Let the remote end finish, and release the connection."""
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(EXIT_WAIT_S)
        self.abort()
        self._process.wait()
        self._process.stdout.close()
        self._errors.close()

    def _exchange(self, request: str, timeout_s: float) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        timer = threading.Timer(timeout_s, self._time_out)
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                print(request, file=self._process.stdin, flush=True)
            answers = (
                line for line in self._process.stdout if line.startswith(remote.ANSWER_PREFIX)
            )
            line = next(answers, "")
        finally:
            timer.cancel()
        if not line.endswith("\n"):
            raise HostError(self._describe_failure(timeout_s))
        try:
            answer = json.loads(line.removeprefix(remote.ANSWER_PREFIX))
            if "problem" in answer:
                raise HostError(answer["problem"])
            return answer["result"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise HostError(f"its answer {line[:80]!r} is garbled; try again") from None

    def _time_out(self) -> None:
        self._has_timed_out = True
        self.abort()

    def _describe_failure(self, timeout_s: float) -> str:
        if self._has_timed_out:
            return f"no answer in {timeout_s:g} s; check that `ssh {self._destination}` works"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_WAIT_S)
        self._errors.seek(0)
        output = self._errors.read().strip() or "the connection was closed"
        remedy = next(remedy for symptom, remedy in _REMEDIES.items() if symptom in output)
        return "\n".join([*output.splitlines()[-2:], remedy.format(self._destination)])
