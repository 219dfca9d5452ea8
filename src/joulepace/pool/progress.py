"""Reports the progress of a call to the user's function, or as a bar."""

import contextlib
from collections.abc import Callable, Iterator

from joulepace.common.errors import InputError

Progress = Callable[[int, int], object] | bool | None


def check_progress(progress: object) -> None:
    """Raise `InputError` unless this is a valid argument `progress`."""
    if not (callable(progress) or isinstance(progress, bool | None)):
        raise InputError("progress must be True, or a function: progress(done, n)")


@contextlib.contextmanager
def open_progress(progress: Progress, name: str, n: int) -> Iterator[Callable[[int], object]]:
    """Give a function that takes the number of finished iterations of one call."""
    if not progress:
        yield lambda done: None
    elif callable(progress):
        yield lambda done: progress(done, n)
    else:
        import rich.console
        import rich.markup
        import rich.progress

        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(console=console, transient=True) as bar:
            task = bar.add_task(rich.markup.escape(name), total=n)
            yield lambda done: bar.update(task, completed=done)
