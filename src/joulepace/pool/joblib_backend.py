"""The back end through which joblib, and so scikit-learn, runs its tasks on a pool."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joulepace.common.cpu_quota import usable_cpus
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.pool.execution.executor import AbortableExecutor
from joulepace.pool.pool import Pool, open_executor

NAME = "joulepace"


class _DefaultPools:
    """Keeps the pool that serves joblib if the program gives none, as starting one is slow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[int, Pool] | None = None

    def of_size(self, workers: int) -> Pool:
        """Return a pool of so many workers. One of another size closes once it is unused."""
        with self._lock:
            if self._latest is None or self._latest[0] != workers:
                self._latest = workers, Pool(workers, isolate=True)
            return self._latest[1]

    def forget(self) -> None:
        """Drop the pool, which a forked child cannot use."""
        self._lock = threading.Lock()
        self._latest = None


_default_pools = _DefaultPools()
os.register_at_fork(after_in_child=_default_pools.forget)


def register_joblib(pool: Pool | None = None) -> None:
    """Make "joulepace" the name of a back end of joblib.

    Its tasks run on `pool`. By default they run on a local pool of `n_jobs` workers.
    """
    if not (pool is None or isinstance(pool, Pool)):
        raise InputError(f"pool: {pool!r:.80} is not valid; it must be a joulepace.Pool")
    try:
        import joblib
        from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
    except ImportError:
        raise JoulepaceError(
            "joblib is missing; install joulepace with its extra, [joblib]"
        ) from None
    bases = _PoolBackend, AutoBatchingMixin, ParallelBackendBase
    joblib.register_parallel_backend(NAME, type("JoulepaceBackend", bases, {"pool": pool}))


class _PoolBackend:
    """Has the methods of joblib's `ParallelBackendBase` that are particular to a pool."""

    pool: Pool | None
    supports_retrieve_callback = True
    # Choosing this back end is asking for workers, so `n_jobs` need not be given too.
    default_n_jobs = -1
    _executor: AbortableExecutor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        workers = open_executor(self.pool)._max_workers if self.pool else usable_cpus()
        return max(workers + 1 + (n_jobs or -1), 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        n_jobs = self.effective_n_jobs(n_jobs)
        # With one job, joblib runs the tasks itself.
        if n_jobs > 1:
            self._executor = open_executor(self.pool or _default_pools.of_size(n_jobs))
        return n_jobs

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        assert self._executor
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    # joblib used this name before version 1.5.
    apply_async = submit

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            self._executor.abort()

    def terminate(self) -> None:
        self._executor = None
        self.reset_batch_stats()  # type: ignore[attr-defined]
