"""Describes the actions that a plan consists of."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Action:
    """Describes one call of a method of `remote.ActionRunner`, which is made on the host."""

    # The user sees this. It is empty if the action is a detail of the one before.
    description: str
    method: str
    arguments: Mapping[str, object] = field(repr=False)


def run(description: str, *command: str) -> Action:
    """Return an action that runs a command, and fails if the command does."""
    return Action(description, "run", {"command": command})


def attempt(description: str, *command: str, stdin: str = "") -> Action:
    """Return an action that runs a command, and only reports whether it succeeded."""
    return Action(description, "succeeds", {"command": command, "stdin": stdin})


def write(description: str, path: str, text: str) -> Action:
    """Return an action that writes a file, and makes it executable if it is a script."""
    mode = 0o755 if text.startswith("#!") else 0o644
    return Action(description, "write", {"path": path, "text": text, "mode": mode})


def remove(description: str, *paths: str, empty_up_to: str | None = None) -> Action:
    """Return an action that removes files or folders."""
    return Action(description, "remove", {"paths": paths, "empty_up_to": empty_up_to})
