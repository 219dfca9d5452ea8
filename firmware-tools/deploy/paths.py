"""Where things are on a host, and the commands that run there."""

from dataclasses import dataclass

from joulepace.firmware_tools.deploy.inventory import Host

USER = "joulepace"
WORKER_USER = "joulepace-worker"
AGENT_UNIT = "joulepace-agent.service"
ACCESS_UNIT = "joulepace-access"

HOME = "/opt/joulepace"
CODE = f"{HOME}/current"
NEXT_CODE = f"{HOME}/next"
PREVIOUS_CODE = f"{HOME}/previous"
# Written last, so that an install which was cut short is taken up again.
RECEIPT = f"{HOME}/receipt.json"
# Under a prefix, the agent's command and its stop step.
LAUNCH = f"{HOME}/launch"
SETTINGS = "/etc/joulepace"
KEYS = f"{SETTINGS}/agent-keys"
BOARD_FILE = f"{SETTINGS}/agent-board.toml"
# The agent's default for root, so that `sudo joulepace restore` finds it.
STATE_NAME = "joulepace/agent"
STATE = f"/var/lib/{STATE_NAME}"
COMMAND = "/usr/local/bin/joulepace"
UNITS = "/etc/systemd/system"
SYSUSERS = "/etc/sysusers.d/joulepace.conf"
TMPFILES = "/etc/tmpfiles.d/joulepace-agent.conf"
UDEV_RULES = "/etc/udev/rules.d/70-joulepace-agent.rules"


@dataclass(frozen=True)
class Layout:
    host: Host
    controller: str

    @property
    def is_system(self) -> bool:
        """Otherwise all is under a prefix, and nothing outside it is touched."""
        return not self.host.prefix

    def at(self, path: str) -> str:
        return (self.host.prefix or "").removesuffix("/") + path

    def joulepace(self, code: str = CODE) -> list[str]:
        return [self.host.interpreter, "-I", self.at(code)]

    @property
    def agent(self) -> list[str]:
        host = self.host
        words = ["agent", "--controller", self.controller, "--keys", self.at(KEYS), *self._places]
        if host.board:
            words += ["--board", self.at(BOARD_FILE) if host.board_file else host.board]
        if host.mock:
            words += ["--mock", host.mock]
        if host.workers:
            words += ["--workers", str(host.workers), "--worker-user", WORKER_USER]
        return [*self.joulepace(), *words, *(host.options or ())]

    @property
    def restore(self) -> list[str]:
        return [*self.joulepace(), "restore", *self._places]

    @property
    def _places(self) -> list[str]:
        root = ["--root", self.host.root] if self.host.root else []
        return ["--state-dir", self.at(STATE), *root]
