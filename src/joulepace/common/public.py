"""Marks the classes that programs import from `joulepace` itself."""

from typing import TypeVar

T = TypeVar("T")


def public(cls: type[T]) -> type[T]:
    """Give a class its public path, for tracebacks and pickles, wherever it is defined."""
    cls.__module__ = "joulepace"
    return cls
