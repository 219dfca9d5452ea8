"""Files in memory that carry one large payload after another.

The kernel takes several times longer to provide fresh pages than to copy into them.
"""

import fcntl
import os

from joulepace.worker.protocol._packets import MemoryFile

# So many files are kept, of at most this size.
MAX_FILES = 3
MAX_BYTES = 64 << 20


class ReusableFiles:
    """Gives out a file again once no process has it open or mapped.

    Each use opens the file anew and locks it. That lock travels with the descriptor, and the kernel
    releases it when the last copy of the descriptor, and the last mapping of it, are gone.
    """

    def __init__(self) -> None:
        self._files: list[MemoryFile] = []

    def take(self, size: int) -> MemoryFile:
        """Return a file for a payload of this size, with any old content."""
        if size <= MAX_BYTES:
            for file in self._files:
                if locked := _open_locked(file):
                    return locked
        file = MemoryFile()
        if size <= MAX_BYTES and len(self._files) < MAX_FILES and (locked := _open_locked(file)):
            self._files.append(file)
            return locked
        return file


def _open_locked(file: MemoryFile) -> MemoryFile | None:
    try:
        opened = MemoryFile(os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDWR))
        fcntl.flock(opened.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return None
    return opened
