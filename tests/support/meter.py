"""A serial meter on a real pseudo-terminal, behind a link as in /dev/serial/by-id."""

import contextlib
import functools
import operator
import os
import select
import threading
import tty


def line_3(first_mw, second_mw=0):
    """Return a line as a current SmartPower 3 sends it."""
    channels = "".join(f"05100,0900,{mw:05d},{int(mw > 0)},00," for mw in (first_mw, second_mw))
    body = f"0000012000,19012,0301,20000,0,{channels}".encode()
    return b"%s%02x,%02x\r\n" % (body, -sum(body) % 256, functools.reduce(operator.xor, body))


class FakeMeter:
    """The far end of a serial port, which a test can write to and unplug."""

    def __init__(self, link):
        self.link = link
        self.plug_in()

    def plug_in(self):
        self._far, self._near = os.openpty()
        tty.setraw(self._near)
        os.set_blocking(self._far, False)
        self.link.symlink_to(os.ttyname(self._near))

    def unplug(self):
        if self.link.is_symlink():
            self.link.unlink()
            os.close(self._far)
            os.close(self._near)

    def send(self, data):
        """Write `data`, and return once the port has it."""
        os.write(self._far, data)
        select.select([self._near], [], [], 5)

    def received(self):
        """Return what the driver has written to the meter."""
        return os.read(self._far, 100) if select.select([self._far], [], [], 0.05)[0] else b""

    @contextlib.contextmanager
    def logging(self, line):
        """Send `line` again and again for the length of a `with` block."""
        stop = threading.Event()

        def log():
            while not stop.wait(0.02):
                with contextlib.suppress(BlockingIOError):
                    os.write(self._far, line)

        thread = threading.Thread(target=log)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
