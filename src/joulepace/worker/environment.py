"""Carries the working directory, `sys.path` and NumPy's error settings from caller to worker."""

import os
import sys
from typing import Any

import msgpack
import numpy as np

# This returns a value that changes whenever `np.geterr()` does. NumPy 2's own variable is far
# faster to read. It is private, so `np.geterr` itself serves where the variable is missing.
_error_variable = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
float_error_state = _error_variable.get if _error_variable else np.geterr


def pack(directory: bytes | None, paths: list[str] | None) -> bytes:
    """Pack the caller's environment. A worker on another machine gets no directory and no paths."""
    encoded_paths = [os.fsencode(path) for path in paths or ()]
    packed: bytes = msgpack.packb([directory, encoded_paths, np.geterr()])
    return packed


def apply(packed: Any) -> None:
    """Give this worker the environment that `pack` recorded."""
    directory, paths, float_errors = msgpack.unpackb(packed)
    if paths:
        sys.path[:] = map(os.fsdecode, paths)
    if directory:
        os.chdir(directory)
    for error, action in float_errors.items():
        # The caller's own handler cannot be called from here.
        if action in ("call", "log"):
            float_errors[error] = "warn"
    np.seterr(**float_errors)
