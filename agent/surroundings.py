"""What a body relies on beside its arguments, carried from the caller to a local worker."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import numpy as np


def capture() -> bytes:
    folder = None
    # The working folder may have been deleted.
    with contextlib.suppress(OSError):
        folder = str(Path.cwd())
    return pickle.dumps((folder, sys.path, np.geterr()))


def adopt(captured: bytearray) -> None:
    folder, sys.path[:], float_errors = pickle.loads(captured)
    if folder:
        os.chdir(folder)
    # The caller's own handler cannot be called from here.
    np.seterr(**{k: "warn" if v in ("call", "log") else v for k, v in float_errors.items()})
