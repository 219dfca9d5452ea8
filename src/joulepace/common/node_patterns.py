"""Matches node names against the names and patterns in a `nodes` list."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase, translate
from typing import Annotated

from joulepace.common.schema import Rule

_PATTERN = re.compile(r"(?![.:-])([A-Za-z0-9_.:*?-]|\[!?[A-Za-z0-9_.:-]+\])+")

NodePattern = Annotated[
    str,
    Rule(
        "a name of up to 64 ASCII letters, digits and . _ : - that starts with a letter, digit "
        'or _, or a pattern of such names with * ? and [], such as "xu4-*"',
        lambda text: len(text) <= 64 and _PATTERN.fullmatch(text),
    ),
]
NodePatterns = Annotated[
    tuple[NodePattern, ...], Rule('a list of agent names or patterns, such as ["xu4-1"]', len)
]


def is_pattern(text: str) -> bool:
    """Return whether an entry stands for many names."""
    return "*" in text or "?" in text or "[" in text


def named(patterns: Iterable[str]) -> list[str]:
    """Return the entries that are plain names."""
    return [text for text in patterns if not is_pattern(text)]


class NodeMatcher:
    """A matcher answers for one `nodes` list, as quickly for a thousand names as for one."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._names = dict.fromkeys(named(patterns))
        self._patterns = [text for text in patterns if is_pattern(text)]
        self._fits = re.compile("|".join(map(translate, self._patterns)) or "(?!)").match

    def matches(self, name: str) -> bool:
        """Return whether the list has that name, or a pattern that fits it."""
        return name in self._names or bool(self._fits(name))

    def select(self, known: Iterable[str]) -> list[str]:
        """Return the plain names in their order, and then the `known` names that a pattern fits."""
        found = filter(self.matches, known) if self._patterns else ()
        return list(self._names | dict.fromkeys(sorted(found)))

    def unmatched(self, members: Sequence[str]) -> list[str]:
        """Return the patterns that fit none of these names."""
        return [
            text for text in self._patterns if not any(fnmatchcase(name, text) for name in members)
        ]
