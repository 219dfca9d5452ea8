"""What a body relies on beside its arguments, carried from the caller to a worker."""

import os
import sys
from typing import Any

import msgpack
import numpy as np

# What changes whenever `np.geterr()` does. NumPy 2's own variable is far quicker to read.
_variable = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
_float_state = _variable.get if _variable else np.geterr


class Watcher:
    """In the caller. Paths mean something on its own machine only."""

    def __init__(self, is_local: bool) -> None:
        self._is_local = is_local
        self._seen: tuple[bytes | None, list[str] | None, Any] = None, None, None
        self._captured = b""

    def capture(self) -> bytes:
        """The same object for as long as nothing changes."""
        folder, paths = None, None
        if self._is_local:
            paths = sys.path
            try:  # noqa: SIM105
                folder = os.getcwdb()  # noqa: PTH109
            except OSError:
                pass  # It has been deleted.
        if (folder, paths, float_state := _float_state()) != self._seen:
            self._seen = folder, paths and paths.copy(), float_state
            encoded = [os.fsencode(each) for each in paths or ()]
            captured = msgpack.packb([folder, encoded, np.geterr()])
            if captured != self._captured:
                self._captured = captured
        return self._captured


def adopt(captured: Any) -> None:
    folder, paths, float_errors = msgpack.unpackb(captured)
    if paths:
        sys.path[:] = map(os.fsdecode, paths)
    if folder:
        os.chdir(folder)
    # The caller's own handler cannot be called from here.
    np.seterr(**{k: "warn" if v in ("call", "log") else v for k, v in float_errors.items()})
