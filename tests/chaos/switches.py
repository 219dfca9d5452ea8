"""The nodes' power switches, which the controller works by its `power_off` and `wake` commands."""

import contextlib


class Switches:
    """A node is off while a folder has a file of its name."""

    def __init__(self, folder):
        self._off = folder / "off"
        self._off.mkdir(parents=True)
        # While this file exists, a wake-up only ends with the status that it holds.
        self._deaf = folder / "deaf"
        self.power_off_command = ["touch", f"{self._off}/{{node}}"]
        script = f'test -e {self._deaf} && exit $(cat {self._deaf}); rm -f {self._off}/"$0"'
        self.wake_command = ["sh", "-c", script, "{node}"]

    def is_off(self, node):
        return (self._off / node).exists()

    def off(self):
        """Return the names of the nodes that are off."""
        return {path.name for path in self._off.iterdir()}

    @contextlib.contextmanager
    def deaf(self, exit_status):
        """Let every wake-up fail. With a status of 0 it fails in silence, as Wake-on-LAN does."""
        self._deaf.write_text(f"{exit_status}\n")
        yield
        self._deaf.unlink()
