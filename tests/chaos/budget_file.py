"""The budget's `max_w_file`, which faults move and garble."""

import contextlib

MAX_W = 120.0
# This leaves room for all nodes under a full load, so that none has to stay off.
USUAL_W = 80.0
# All five nodes draw about 22 W at rest, so the deeper cuts cannot be met while all are on.
CUTS_W = (32.0, 26.0, 23.0, 19.0, 12.0)
RAISES_W = (100.0, 500.0)
# None stands for a missing file.
GARBAGE = (None, b"", b"full\n", b"-5\n", b"nan\n", b"900 900\n", b"\xff\xfe\x00\x9c9")


class BudgetFile:
    """The file holds the value of the latest move that still lasts, unless it is garbled."""

    def __init__(self, path):
        self.path = path
        self._moves_w = [USUAL_W]
        self._garbage = []
        self._write()

    @property
    def max_w(self):
        """Return the limit that the file sets, or None while it is garbled."""
        return None if self._garbage else min(self._moves_w[-1], MAX_W)

    def moved(self, watts):
        """Return a context in which the file holds this value."""
        return self._with(self._moves_w, watts)

    def garbled(self, content):
        """Return a context in which the file holds these bytes, or with None is missing."""
        return self._with(self._garbage, content)

    @contextlib.contextmanager
    def _with(self, stack, item):
        stack.append(item)
        self._write()
        yield
        stack.remove(item)
        self._write()

    def _write(self):
        content = self._garbage[-1] if self._garbage else f"{self._moves_w[-1]}\n".encode()
        if content is None:
            self.path.unlink(missing_ok=True)
        else:
            self.path.write_bytes(content)
