"""Waking and stopping a loop that polls."""

import contextlib
import select

from joulepace.common.process import Waker


def is_readable(waker):
    return bool(select.select([waker], [], [], 0)[0])


def test_waking_does_not_stop_the_loop_and_stopping_wakes_it():
    with contextlib.closing(Waker()) as waker:
        waker.wake()
        assert (is_readable(waker), waker.stopping) == (True, False)
        waker.clear()
        assert not is_readable(waker)
        waker.stop()
        assert (is_readable(waker), waker.stopping) == (True, True)
