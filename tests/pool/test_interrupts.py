"""Ctrl-C at chosen moments of the start and the end of a pool's processes."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import joulepace
from joulepace.pool.backends.processes import ProcessBackend
from joulepace.pool.checks.forked import run_in_fork
from joulepace.worker.process import WorkerProcess

from support.processes import children_of, command_lines

# A finalizer swallows the interrupt that strikes it.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture
def new_children():
    """Give a function that lists the children born since the test began, zombies included."""
    before = set(children_of(os.getpid()))
    return lambda: command_lines(set(children_of(os.getpid())) - before)


def interrupt_at(moment, action):
    """Interrupt `action` at one of the points where Python handles signals, if it has so many."""
    moments, caller = itertools.count(), os.getpid()

    def count(frame, event, argument):
        if event in ("call", "c_return") and os.getpid() == caller and next(moments) == moment:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)
    return next(moments) > moment


def test_no_moment_of_an_interrupt_leaves_a_worker_behind(new_children):
    def start_and_end():
        backend.start_spare()
        backend.sleep(0.0)
        backend.reset()

    for moment in itertools.count():
        with contextlib.closing(ProcessBackend(1, isolate=True)) as backend:
            was_interrupted = interrupt_at(moment, start_and_end)
        assert not new_children(), f"after an interrupt at moment {moment}"
        if not was_interrupted:
            break


def test_an_interrupt_during_the_fork_leaves_no_worker_behind(new_children, monkeypatch):
    def fork_and_interrupt(*arguments):
        pid = fork(*arguments)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return pid

    fork = subprocess._fork_exec
    monkeypatch.setattr(subprocess, "_fork_exec", fork_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        joulepace.Pool(2)
    assert not new_children()


def test_an_interrupt_while_a_pool_waits_for_its_workers_to_exit_kills_them(
    new_children, monkeypatch
):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    pool = joulepace.Pool(3)
    monkeypatch.setattr(WorkerProcess, "exit_reason", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.close()
    assert not new_children()


def test_an_interrupt_leaves_no_forked_copy_behind(new_children):
    def interrupt_after_fork(frame, event, argument):
        # A hook of the fork would swallow the interrupt.
        is_ours = frame.f_code is run_in_fork.__code__ and os.getpid() == caller
        if event == "c_return" and is_ours and new_children():
            raise KeyboardInterrupt

    caller = os.getpid()
    sys.setprofile(interrupt_after_fork)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_fork(lambda: time.sleep(60), 60)
    finally:
        sys.setprofile(None)
    assert not new_children()
