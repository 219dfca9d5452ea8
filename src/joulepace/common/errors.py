"""The errors that users see. Each message says what is wrong, where, and what to do."""


class JoulepaceError(Exception):
    """The base of every error that joulepace raises on purpose."""

    __module__ = "joulepace"


class InputError(JoulepaceError, ValueError):
    """A file, argument or option is wrong. A command exits with status 2."""

    __module__ = "joulepace"


class WorkerError(JoulepaceError):
    """A loop's worker died, could not start, or raised something that cannot be rebuilt."""

    __module__ = "joulepace"
