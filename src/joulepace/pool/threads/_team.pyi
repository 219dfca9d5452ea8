from joulepace.pool.scheduling._observer import FinishedChunks

class Team(FinishedChunks):
    """Runs the chunks of one call at a time on `size` threads, and logs those of the last call."""

    size: int
    # A team also closes itself when it has to leave a thread behind in a body.
    is_closed: bool

    def __init__(self, size: int, spin_s: float) -> None:
        """Start no thread. Each will spin for `spin_s` before it sleeps."""

    def serve(self, index: int) -> None:
        """Be the thread with this index, until the team is closed."""

    def close(self) -> None: ...
