"""Holds numeric libraries to one thread, since each process of a pool has one core."""

import contextlib
import functools
import os
import sys
from typing import Any

# Libraries read these when they load, so they limit a process that is yet to start.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# In a shorter call, it is not worth the microseconds to hold a caller's BLAS to one thread.
MIN_BLAS_LIMIT_S = 0.01


def limit_blas_threads() -> contextlib.AbstractContextManager[Any]:
    """Limit the loaded libraries to one thread, unless the user has set a number.

    The limit starts at once. If the result is used in a `with` statement, it ends with the block.
    """
    if any(name in os.environ for name in THREAD_VARIABLES):
        return contextlib.nullcontext()
    libraries = _find_libraries(len(sys.modules))
    limit: contextlib.AbstractContextManager[Any] = libraries.limit(limits=1)
    return limit


@functools.lru_cache(1)
def _find_libraries(module_count: int) -> Any:
    """Find the loaded libraries. That takes milliseconds, so it is redone only after an import."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
