"""A user's loop program: `python -m chaos.program NAME CONTROLLER`.

It prints a line of JSON for each step, and judges nothing itself.
"""

import itertools
import json
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import joulepace
from joulepace.pool.energy import local_agent

PAUSE_S = 0.15
# A pool is closed after this many steps, so that faults also meet opening and closing.
# A new local pool also replaces a local agent that was killed.
POOL_STEPS = {"paced": 150, "plain": 150, "local": 60}
SCHEDULES = ("auto", "static", "gss", "fac2", "awf-c", "af")


def arguments(step):
    """Return a step's arguments. They differ in each step, so a late row is a wrong row.

    Every seventh table is large enough to travel in slices.
    """
    return 20 + step % 37, step, np.arange(40_000 if step % 7 == 0 else 100) * (step + 1)


def rows(start, stop, step, table):
    """Return the right rows for a range, which the body and the invariant both compute."""
    index = np.arange(start, stop)
    return np.column_stack([index, index * 0 + step, table[-1 - index]])


def digest(result):
    """Return a checksum of a call's result."""
    return zlib.crc32(result.tobytes())


def _body(start, stop, step, table):
    time.sleep(0.002 * (stop - start))
    return rows(start, stop, step, table)


def _open_pool(name, controller):
    if name == "local":
        return joulepace.Pool(workers=2, deadline_s=1.0, state="disk/loops.json")
    deadline_s = 1.0 if name == "paced" else None
    return joulepace.Pool.connect(controller, keys="keys", deadline_s=deadline_s, isolate=True)


def _print_record(**record):
    print(json.dumps(record), flush=True)


def main(name, controller):
    """Make steps for ever, and open a new pool after each error."""
    local_agent.ROOT = Path("root").resolve()
    steps = itertools.count()
    while True:
        opened_s = time.monotonic()
        try:
            with _open_pool(name, controller) as pool:
                _print_record(opened=True)
                loops = [
                    pool.loop(_body, name=f"{name}-{schedule}", schedule=schedule)
                    for schedule in SCHEDULES
                ]
                for step in itertools.islice(steps, POOL_STEPS[name]):
                    result = loops[step % len(loops)](*arguments(step))
                    energies_j = {node.name: node.energy_j for node in pool.stats.nodes}
                    open_s = time.monotonic() - opened_s
                    _print_record(
                        step=step, digest=digest(result), energies_j=energies_j, open_s=open_s
                    )
                    time.sleep(PAUSE_S)
        except joulepace.JoulepaceError as error:
            _print_record(error=str(error))
            time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
