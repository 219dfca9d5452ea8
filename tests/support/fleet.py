"""A real sshd on loopback, a controller with keys, and inventories that join the two."""

import getpass
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from joulepace.firmware_tools.deploy.inventory import DEBIAN_PYTHON
from joulepace.sim.testbed.processes import free_port
from joulepace.wire import keys

from support.processes import JOULEPACE, eventually, program_or_skip


def debian_packages_or_skip(*modules):
    """Skip the test unless Debian's own Python can import these modules."""
    try:
        subprocess.run(
            [DEBIAN_PYTHON, "-I", "-c", f"import tomllib, {', '.join(modules)}"], check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs: apt-get install {' '.join(f'python3-{module}' for module in modules)}")


class Fleet:
    """A controller and an sshd for `joulepace deploy` to work on.

    Its SSH configuration has the hosts `board`, `stranger` (an unknown key) and `dead`.
    """

    def __init__(self, launcher, wrapper=(), path=os.defpath):
        """`wrapper` is a command that runs sshd, and `path` is PATH in a session."""
        self.launcher = launcher
        self.folder = launcher.folder
        self.keys = self.folder / "keys"
        self.identity = keys.create_controller_key(self.keys)
        sshd = program_or_skip("sshd", "openssh-server")
        launcher.controller('keys = "keys"')
        port = free_port()
        self._configure_ssh(port, path)
        if os.geteuid() == 0:
            # Root's sshd will not start without this empty folder, which its own unit makes.
            Path("/run/sshd").mkdir(exist_ok=True)
        self.sshd = launcher.spawn(*wrapper, sshd, "-D", "-e", "-f", self.folder / "sshd_config")

        def listens():
            assert self.sshd.poll() is None, self.sshd.output()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(listens)
        launcher.status(self.identity)

    def _configure_ssh(self, port, path):
        folder = self.folder
        for name in ("host_key", "user_key"):
            words = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(words, check=True)
        (folder / ".bashrc").write_text("printf 'a login script that talks'\n")
        (folder / "known_hosts").write_text(f"board {(folder / 'host_key.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nUsePAM no\n"
            f"AuthenticationMethods publickey\nSetEnv HOME={folder} PATH={path}\n"
        )
        (folder / "ssh_config").write_text(
            f"Host dead\nPort {free_port()}\nHost stranger\nHostKeyAlias stranger\n"
            f"Host *\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias board\n"
            f"User {getpass.getuser()}\nIdentityFile {folder}/user_key\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
        )

    def write(self, *hosts):
        """Write the inventory, with a dictionary of keys for each host."""
        lines = [f'controller = "{self.launcher.address}"', 'keys = "keys"']
        lines += ['ssh_config = "ssh_config"', "[defaults]"]
        for host in hosts:
            lines += ["[[host]]"]
            pairs = {"ssh": "board", **host}.items()
            lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in pairs]
        (self.folder / "inventory.toml").write_text("\n".join(lines))

    def deploy(self, *words, status=0):
        """Run `joulepace deploy`, and return each host's outcome by its name."""
        words = ["deploy", self.folder / "inventory.toml", "--json", *words]
        done = subprocess.run([*JOULEPACE, *words], capture_output=True, text=True, timeout=170)
        assert done.returncode == status, done.stdout + done.stderr
        return {host["name"]: host for host in json.loads(done.stdout)["hosts"]}

    def node(self, name, condition=lambda node: node.online):
        return self.launcher.node(name, condition, self.identity)

    def close(self):
        """End the agents that a test has left under its prefixes."""
        for record in self.folder.glob("*/opt/joulepace/process.json"):
            pid = json.loads(record.read_text())["pid"]
            command = Path(f"/proc/{pid}/cmdline")
            if command.exists() and bytes(self.folder) in command.read_bytes():
                os.kill(pid, signal.SIGKILL)
