"""Functions that Ctrl-C has to wait for."""

import _thread
import signal
import threading

import pytest

from joulepace.common.interrupts import uninterrupted


def test_the_result_and_the_exception_reach_the_caller():
    assert uninterrupted(int)("11", base=2) == 3
    with pytest.raises(ValueError, match="invalid literal"):
        uninterrupted(int)("x")


def test_an_interrupt_is_raised_after_the_end_and_outranks_an_error():
    def interrupt(number, frame):
        handled.release()
        raise KeyboardInterrupt

    @uninterrupted
    def work():
        # A signal that comes just before the main thread blocks does not wake it.
        while not handled.acquire(timeout=0.5):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        steps.append("ended")
        raise OSError

    steps, handled = [], threading.Semaphore(0)
    usual = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert steps == ["ended"]


def test_without_a_thread_to_be_had_the_caller_does_the_work(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    assert uninterrupted(threading.get_ident)() == threading.get_ident()
