from typing import Any

from joulepace.pool.threads.c_signature import CSignature

class CFunction:
    """A C function as a body. It takes arrays for pointers, and runs without the GIL."""

    __name__: str
    has_result: bool

    def __init__(self, signature: CSignature) -> None: ...
    def __call__(self, start: int, stop: int, *args: Any) -> float | int | None: ...
