"""Keeps Ctrl-C out of steps that must not be left half done, such as the start of a process."""

import _thread
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Make a short function run to its end before the exception of a signal handler is raised.

    That exception takes the place of the result, so the function itself must record whatever it
    has acquired. It runs in another thread, since handlers run only in the main one. Blocking the
    signals would not do, because Python also handles those that any other thread has received.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if threading.get_ident() != threading.main_thread().ident:
            return function(*args, **kwargs)
        return _run_in_thread(functools.partial(function, *args, **kwargs))

    return wrapper


def _run_in_thread(function: Callable[[], R]) -> R:
    threads: list[int] = []
    results: list[R] = []
    errors: list[BaseException] = []
    interrupts: list[BaseException] = []
    # The waits of `threading` are written in Python, and an interrupt can corrupt them.
    ended = _thread.allocate_lock()
    ended.acquire()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        ended.release()

    while not (results or errors):
        try:
            if not threads:
                # No handler can run between the start and its record, since C code does both.
                threads.extend(map(_thread.start_new_thread, [run], [()]))
            ended.acquire()
        except BaseException as error:
            if not threads and isinstance(error, RuntimeError | MemoryError):
                # There is no thread to be had, as when the interpreter shuts down.
                run()
            else:
                interrupts.append(error)
    try:
        if interrupts or errors:
            raise (interrupts or errors)[0]
        return results[0]
    finally:
        # A traceback refers to these lists, and the cycle would keep the callers' objects alive.
        interrupts.clear()
        errors.clear()
