"""Decides whether a call that has failed on its read-only arguments should get writable ones."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from joulepace.pool.shipping.packing import arrays_in
from joulepace.worker.payloads._fast import mapping_of
from joulepace.worker.payloads.mapped import WRITABLE_MAPPINGS


def should_unlock(
    error: Exception, body: Callable[..., Any], args: tuple[Any, ...], reaches_shared: bool
) -> bool:
    """Return whether to repeat the call. If not, add advice to an error that is about this.

    Compiled code with a fixed signature refuses a read-only array, even if it only reads. And a
    body may write to a memory-mapped file, since every process has the same one.
    """
    text = str(error)
    is_signature = "buffer source array is read-only" in text or (
        "No matching definition" in text and "readonly array" in text
    )
    if not (is_signature or "read-only" in text):
        return False
    mappings = [mapping_of(array) for array in arrays_in(args) if array.flags.writeable]
    is_shared = [mapping in WRITABLE_MAPPINGS for mapping in mappings if mapping is not None]
    # A function in Python may have written to a shared array before it failed.
    may_repeat = not (reaches_shared or any(is_shared)) or not isinstance(body, FunctionType)
    if may_repeat and (is_signature or not all(is_shared)):
        return True
    error.add_note("a loop's arguments are read-only, unless they come from pool.shared")
    return False
