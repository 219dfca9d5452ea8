from joulepace.pool.execution._runner import CallRunner

class ThreadRunner(CallRunner):
    """Runs calls on `ThreadWorkers`. The body gets the caller's own arguments."""
