from collections.abc import Callable, Iterable
from typing import Any

def read_only(value: Any) -> Any:
    """A body's writes would reach only one worker's copy, so they are made to fail everywhere."""

def all_read_only(args: Iterable[Any]) -> tuple[Any, ...]: ...
def compute(
    body: Callable[..., Any], start: int, stop: int, args: tuple[Any, ...], may_share: bool = False
) -> Any:
    """An array, a list, or a tuple of those. What the body could overwrite later is copied."""

def join(parts: list[Any]) -> Any:
    """One result, in new memory, from what `compute` returned for consecutive ranges."""
