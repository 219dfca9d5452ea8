"""Keeps threads without a GIL from fighting over the reference counts of a body's constants.

Free-threaded Python makes the numbers in a function immortal, but not if `compile` has made its
code, as for a module without a `.pyc` file. Two threads then run it at half the speed of one.
"""

import sys
from collections.abc import Iterable
from types import CodeType, FunctionType


def make_immortal(functions: Iterable[FunctionType]) -> None:
    """Give each function an equal copy of its code, whose constants Python makes immortal."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        for function in functions:
            function.__code__ = _copy(function.__code__)


def _copy(code: CodeType) -> CodeType:
    constants = (_copy(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_consts=tuple(constants))
