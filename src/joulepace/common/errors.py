"""The errors that users see. Each message says what is wrong, where, and what to do."""

from joulepace.common.public import public


@public
class JoulepaceError(Exception):
    """The base of every error that joulepace raises on purpose."""


@public
class InputError(JoulepaceError, ValueError):
    """A file, argument or option is wrong. A command exits with status 2."""


@public
class WorkerError(JoulepaceError):
    """A loop's worker died, could not start, or raised something that cannot be rebuilt."""
