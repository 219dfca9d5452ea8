"""Reads from a function's byte code which names it uses, and which modules it imports."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
# A longer text is prose, such as a docstring, and no name or expression.
_MAX_TEXT_LENGTH = 80


class CodeNames(NamedTuple):
    """The names in some code, with those of the functions inside it."""

    globals: frozenset[str]
    # Any of these may be an attribute of a module or of a class.
    names: frozenset[str]
    # These are the words in its strings, as in `getattr(settings, "DT")`.
    words: frozenset[str]
    # Each import has the name of a module, and the number of dots before that.
    imports: frozenset[tuple[str, int]]


@functools.lru_cache(4096)
def scan(code: CodeType) -> CodeNames:
    """Return the names in some code."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = CodeNames(
        frozenset(each.argval for each in instructions if each.opname in _GLOBAL_OPERATIONS),
        frozenset(code.co_names),
        frozenset(_words(code.co_consts)),
        # The level of an import, and then its list of names, are pushed just before it.
        frozenset(
            (each.argval, instructions[index - 2].argval)
            for index, each in enumerate(instructions)
            if each.opname == "IMPORT_NAME"
        ),
    )
    inner = [scan(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return CodeNames(*(frozenset().union(*sets) for sets in zip(found, *inner, strict=True)))


def _words(constants: tuple[object, ...]) -> list[str]:
    words = []
    for constant in constants:
        if isinstance(constant, tuple):
            words += _words(constant)
        elif isinstance(constant, str) and len(constant) <= _MAX_TEXT_LENGTH:
            words += [constant, *re.findall(r"\w+", constant)]
    return words
