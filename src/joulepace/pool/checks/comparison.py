"""Tells whether two results of a body are the same, but for their last digits."""

import contextlib
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from joulepace.worker.bodies._results import with_columns

# Floats may differ in the last quarter of their digits, as sums that are taken in another order do.
AGREEING_SHARE = 0.75
# Objects are taken to be the same below this depth, so that a cycle ends.
MAX_DEPTH = 12
# The typical size of a column's numbers is taken from at most this many rows.
MAX_TYPICAL_ROWS = 100


class Comparison:
    """Compares the caller's rows with a worker's."""

    def __init__(self, piece: Any, process_marks: Collection[object] = ()) -> None:
        """Judge digits by the typical number in each column of `piece`, which has more rows.

        Where the caller's result has one of `process_marks`, such as its id, a worker's may differ.
        """
        self._scales = [_typical(column) for column in columns_of(piece)]
        self._process_marks = process_marks

    def are_same(self, ours: Any, theirs: Any) -> bool:
        """Tell whether two results for one range are the same."""
        our_columns, their_columns = columns_of(ours), columns_of(theirs)
        if type(ours) is not type(theirs) or len(our_columns) != len(their_columns):
            return False
        scales = self._scales + [0.0] * len(our_columns)
        return all(map(self._is_same, our_columns, their_columns, scales))

    def _is_same(self, ours: Any, theirs: Any, scale: Any, depth: int = 0) -> bool:
        if ours is theirs or depth > MAX_DEPTH or self._is_process_mark(ours):
            return True
        if isinstance(ours, np.ndarray | np.generic | float | complex):
            return self._are_same_arrays(np.asanyarray(ours), np.asanyarray(theirs), scale, depth)
        if type(ours).__name__ != type(theirs).__name__:
            return False
        if isinstance(ours, str | bytes | int | set | frozenset):
            return bool(ours == theirs)
        if isinstance(ours, type | FunctionType):
            return bool(ours.__name__ == theirs.__name__)
        our_parts, their_parts = _parts(ours), _parts(theirs)
        return len(our_parts) == len(their_parts) and all(
            self._is_same(our_part, their_part, scale, depth + 1)
            for our_part, their_part in zip(our_parts, their_parts, strict=True)
        )

    def _are_same_arrays(self, ours: Any, theirs: Any, scale: Any, depth: int) -> bool:
        if ours.shape != theirs.shape:
            return False
        if np.ma.isMaskedArray(ours) or ours.dtype.names or ours.dtype.hasobject:
            return self._is_same(ours.tolist(), theirs.tolist(), scale, depth + 1)
        if ours.dtype.kind in "fc" and theirs.dtype.kind in "fc":
            relative = np.finfo(ours.dtype).eps ** AGREEING_SHARE
            own_scale = _typical(ours)
            scale = scale if np.shape(scale) in ((), np.shape(own_scale)) else 0.0
            with np.errstate(all="ignore"):
                tolerance = relative * np.maximum(np.maximum(scale, own_scale), _magnitudes(ours))
                is_same = (abs(ours - theirs) <= tolerance) | (ours == theirs)
            is_same |= np.isnan(ours) & np.isnan(theirs)
        elif ours.dtype.kind != theirs.dtype.kind and "U" in ours.dtype.kind + theirs.dtype.kind:
            return False
        else:
            # A time that is missing is not equal to itself.
            is_same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        return all(map(self._is_process_mark, ours[~is_same].tolist()))

    def _is_process_mark(self, value: object) -> bool:
        if isinstance(value, str):
            return any(str(mark) in value for mark in self._process_marks if mark)
        return isinstance(value, int | float) and value in self._process_marks


def columns_of(rows: Any) -> list[Any]:
    """Return the arrays or lists that make up a body's result."""
    if isinstance(rows, dict):
        return list(rows.values())
    return list(rows) if isinstance(rows, tuple) else [rows]


def some_rows(rows: Any, start: int, stop: int) -> Any:
    """Return a range of the rows of a body's result."""
    if isinstance(rows, dict | tuple):
        return with_columns(rows, [column[start:stop] for column in columns_of(rows)])
    return rows[start:stop]


def _typical(column: Any) -> Any:
    """Return the median magnitude over the rows of an array, or over the floats in a list."""
    if isinstance(column, list):
        column = np.array([row for row in column if isinstance(row, float)])
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "fc":
        return 0.0
    if not (column.ndim and column.size):
        return 0.0
    rows = column[:: 1 + len(column) // MAX_TYPICAL_ROWS]
    return np.sort(_magnitudes(rows), axis=0)[(len(rows) - 1) // 2]


def _magnitudes(array: Any) -> Any:
    with np.errstate(all="ignore"):
        magnitudes = np.abs(np.asarray(array))
    return np.where(np.isfinite(magnitudes), magnitudes, 0)


def _parts(value: Any) -> list[Any]:
    """Return what a container holds, or what a pickle would make any other object from."""
    if isinstance(value, dict):
        return [part for key in sorted(value, key=repr) for part in (key, value[key])]
    if isinstance(value, list | tuple):
        return list(value)
    with contextlib.suppress(Exception):
        reduced = value.__reduce_ex__(4)
        parts = [reduced] if isinstance(reduced, str) else reduced[1:]
        return [list(part) if isinstance(part, Iterator) else part for part in parts]
    return []
