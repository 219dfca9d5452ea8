"""Notices when the program on rank 0 waits for ranks that have become workers.

After `Pool.mpi()` without `comm`, the other ranks never return to the program. MPI has no way to
ask what a rank is waiting for, so this looks at the line that the program is stuck in.
"""

import dis
import inspect
import re
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

CHECK_INTERVAL_S = 1.5
# These methods of a communicator may wait for another rank.
_WAITS = re.compile(
    r"all|barrier|bcast|gather|scatter|reduce|(ex)?scan|recv|s?send|m?probe|dup|split|clone|create",
    re.I,
)


def watch(comm_class: type, on_deadlock: Callable[[str], object]) -> None:
    """Start a thread that calls `on_deadlock` with a message, if this thread ever waits so."""
    arguments = threading.get_ident(), comm_class, on_deadlock
    threading.Thread(target=_run, args=arguments, name="joulepace", daemon=True).start()


def _run(thread_id: int, comm_class: type, on_deadlock: Callable[[str], object]) -> None:
    last = None
    while True:
        time.sleep(CHECK_INTERVAL_S)
        call = _describe_waiting_call(sys._current_frames().get(thread_id), comm_class)
        if call and call == last:
            on_deadlock(
                f"{call} would wait for ever: after Pool.mpi(), the other ranks are workers, and "
                "run no more of the program; use Pool.mpi(comm=MPI.COMM_WORLD), from which every "
                "rank returns"
            )
        last = call


def _describe_waiting_call(frame: FrameType | None, comm_class: type) -> str | None:
    """Name the method of a communicator of several ranks that a frame is calling, if any."""
    if frame is None or str(frame.f_globals.get("__name__")).startswith("joulepace."):
        return None
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    call = done[-1].positions if done and "CALL" in done[-1].opname else None
    if not (call and call.lineno):
        return None
    variables = {**frame.f_globals, **frame.f_locals}
    value: Any = None
    for instruction in done:
        place = instruction.positions
        # The expression of the function begins where that of the whole call does.
        if not place or (place.lineno, place.col_offset) != (call.lineno, call.col_offset):
            continue
        name = instruction.argval
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            if re.search("LOAD_(NAME|GLOBAL|FAST|DEREF)", instruction.opname):
                value = variables.get(name[0] if isinstance(name, tuple) else name)
        elif isinstance(value, comm_class) and _WAITS.match(name):
            is_stuck = getattr(value, "size", 1) > 1
            return f"{name}() at {frame.f_code.co_filename}:{call.lineno}" if is_stuck else None
        else:
            value = inspect.getattr_static(value, name, None)
    return None
