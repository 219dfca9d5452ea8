from collections.abc import Callable, Iterable
from typing import Any

def read_only(value: Any) -> Any:
    """Return read-only views of an array, or of the arrays in a tuple, list or dict.

    A body's writes would reach only one worker's copy, so they are made to fail everywhere. Shared
    arrays stay as they are.
    """

def all_read_only(args: Iterable[Any]) -> tuple[Any, ...]:
    """Apply `read_only` to each argument."""

def call_body(
    body: Callable[..., Any], start: int, stop: int, args: tuple[Any, ...], may_share: bool = False
) -> Any:
    """Call the body on one range, and check that it returns one row for each index.

    The result is None, an array, a list, or a tuple or dict of the last two, which are its columns.
    What a later call of the body could overwrite is copied, unless `may_share` says that the result
    is used up before then. The last of `args` may be `Keywords`.
    """

def with_columns(like: Any, columns: list[Any]) -> Any:
    """Return a tuple, named tuple or dict of the same form as `like`, with these columns."""

def have_same_bytes(rows: Any, whole: Any, offset: int) -> bool:
    """Tell quickly whether rows are those of `whole` from `offset` on. False means "not known"."""

def join_rows(parts: list[Any]) -> Any:
    """Join the results of consecutive ranges into one, in new memory."""
