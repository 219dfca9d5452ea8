"""Holds the numeric libraries of a process that is running already to one thread, as a worker's."""

import contextlib
import functools
import os
import sys
from typing import Any

from joulepace.worker.process import THREAD_VARIABLES


def limit_blas_threads() -> contextlib.AbstractContextManager[Any]:
    """From now, until the block ends if there is one. A number that the user has set stands."""
    if any(name in os.environ for name in THREAD_VARIABLES):
        return contextlib.nullcontext()
    limit: contextlib.AbstractContextManager[Any] = _libraries(len(sys.modules)).limit(limits=1)
    return limit


@functools.lru_cache(1)
def _libraries(modules: int) -> Any:
    """The search takes milliseconds, so it is repeated only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
