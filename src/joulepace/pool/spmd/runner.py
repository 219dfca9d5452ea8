"""Runs one call of a loop on all ranks: they meet, compute their chunks, and exchange the rows."""

import contextlib
import math
import operator
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from joulepace.pool.checks.reachable import RankAudit, rank_warnings
from joulepace.pool.execution._runner import CallRunner, PoolState
from joulepace.pool.execution.dispatch_thread import MIN_DISPATCH_THREAD_S
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._dispatcher import Dispatcher
from joulepace.pool.scheduling._observer import CallRecord, LoopObserver
from joulepace.pool.shipping.unlocking import should_unlock
from joulepace.pool.spmd import chunks
from joulepace.pool.spmd.chunks import Report
from joulepace.pool.spmd.ranks import Ranks
from joulepace.pool.spmd.shared_arrays import SharedArrays, Writes
from joulepace.worker.blas_threads import MIN_BLAS_LIMIT_S, limit_blas_threads
from joulepace.worker.bodies._results import all_read_only, join_rows
from joulepace.worker.bodies.items import ItemSlice, apply_to_items
from joulepace.worker.links.mpi import allgather_data
from joulepace.worker.payloads import _fast, remote_errors, safe

Layout = tuple[int, int, int] | None


class _Share(NamedTuple):
    """What one rank tells all others at the end of a call."""

    # These have the starts and the rows of its pieces, or else the range that failed and why.
    starts: list[int]
    is_fast: bool
    frames: list[Any]
    has_failed: bool
    writes: list[Writes]
    # This is empty in most calls.
    audit: dict[str, Any]
    # Rank 0 adds the technique, the number of chunks and the imbalance.
    summary: Sequence[Any]


def _code_of(body: Any, args: tuple[Any, ...]) -> bytes:
    """Return what tells two functions of one name apart, and is the same on every rank."""
    function = args[0] if body is apply_to_items else getattr(body, "body", body)
    code = getattr(function, "__code__", None)
    return b"%d %s" % (code.co_firstlineno, code.co_code) if code else b""


class SpmdRunner(CallRunner):
    """Gives every rank the same result, or the same exception. Only rank 0's autotuner is asked."""

    def __init__(
        self,
        state: PoolState,
        ranks: Ranks,
        shared: SharedArrays,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        allows_pickle: bool,
    ) -> None:
        super().__init__(state, ranks, body, autotuner, observers)
        self._ranks = ranks
        self._shared = shared
        self._name = name
        self._allows_pickle = allows_pickle
        self._packer = _fast.FastPacker()
        self._is_unlocked = False
        # Whether any rank has written to a shared array in the last call.
        self._has_written = False
        self._calls = 0
        self._last_call_s = math.inf
        self._warned: set[str] = set()

    def run(
        self, n: int, args: tuple[Any, ...], layout: Layout, has_workers: bool, report: Report
    ) -> Any:
        run = self._run_together if has_workers else self._run_alone
        try:
            return run(n, args if self._is_unlocked else all_read_only(args), layout, report)
        except (TypeError, ValueError) as error:
            body = self.body if layout is None else self.body.body  # type: ignore[attr-defined]
            is_repeatable = not (self._is_unlocked or self._has_written)
            if not (is_repeatable and should_unlock(error, body, args, not has_workers)):
                raise
        self._is_unlocked = True
        return run(n, args, layout, report)

    def _run_alone(self, n: int, args: tuple[Any, ...], layout: Layout, report: Report) -> Any:
        return CallRunner.run(self, n, args, layout, False, report)

    def _run_together(self, n: int, args: tuple[Any, ...], layout: Layout, report: Report) -> Any:
        self._ranks.meet(f"{self._name}({layout[0] if layout else n})", _code_of(self.body, args))
        self.started_s = time.monotonic()
        for observer in self.observers:
            observer.on_call_began(self.started_s)
        if args and type(args[-1]) is ItemSlice:
            args = (*args[:-1], args[-1]._replace(may_pickle=self._allows_pickle))
        self._calls += 1
        snapshot = self._shared.snapshot()
        audit = RankAudit(self.body, args, snapshot) if self._calls.bit_count() == 1 else None
        rows = chunks.OwnRows(
            lambda start, stop: self.state.call_body(self.body, start, stop, args)
        )
        # Each rank has one core. Setting the limit is worth its time only in a longer call.
        is_long = self._last_call_s > MIN_BLAS_LIMIT_S
        with limit_blas_threads() if is_long else contextlib.nullcontext():
            dispatcher, away_s = self._compute(n, rows, report)
        computed_s = time.monotonic()
        own = self._pack(rows, layout, snapshot, audit, dispatcher)
        shares = [_Share(*share) for share in allgather_data(self._ranks.comm, own)]
        self._ranks.mark_idle()
        self._has_written = any(share.writes for share in shares)
        self._shared.apply([writes for share in shares for writes in share.writes])
        result = self._join(shares, rows)
        call = self._record(
            n, shares[0].summary, dispatcher, away_s + time.monotonic() - computed_s
        )
        self._last_call_s = call.seconds
        for observer in self.observers:
            observer.on_call_ended(call)
        if audit:
            found = rank_warnings([share.audit for share in shares])
            self.warnings.extend(warning for warning in found if warning not in self._warned)
            self._warned.update(found)
        if report and dispatcher is None:
            report(n)
        return result

    def _compute(
        self, n: int, rows: chunks.OwnRows, report: Report
    ) -> tuple[Dispatcher | None, float]:
        """Compute this rank's chunks. Return any dispatcher, and how long it was idle."""
        link = self._ranks.link
        if self._ranks.rank:
            chunks.serve(link, rows)
            return None, 0.0
        dispatcher, away_s = None, 0.0
        worker_ids, labels = self._ranks.participants(self.caller_computes)
        try:
            technique = self.autotuner.choose(n, labels)
            if technique is not None:
                dispatcher = self.autotuner.dispatcher(technique, worker_ids, time.monotonic())
        except Exception as error:
            rows.fail(error)
        if dispatcher is None:
            # Even a serial call is made by one rank alone, since a body may be random.
            size = self.autotuner.limits.max_chunk or n
            for start in range(0, n, size):
                rows.add(start, min(start + size, n))
        else:
            foreman = chunks.Foreman(link, dispatcher, rows, report)
            foreman.run(self.caller_computes and self.expected_s(n) > MIN_DISPATCH_THREAD_S)
            away_s = foreman.away_s
        chunks.dismiss(link, self._ranks.comm.size)
        return dispatcher, away_s

    def _pack(
        self,
        rows: chunks.OwnRows,
        layout: Layout,
        snapshot: dict[int, Any],
        audit: RankAudit | None,
        dispatcher: Dispatcher | None,
    ) -> _Share:
        frames: Any = self._packer.pack(rows.parts)
        is_fast, starts = frames is not None, rows.starts
        if frames is None:
            try:
                frames = (
                    [pickle.dumps(rows.parts)] if self._allows_pickle else safe.pack(rows.parts)
                )
            except Exception as error:
                rows.fail(error)
        if rows.error is not None:
            frames = remote_errors.pack(rows.error, self._allows_pickle)
            starts = list(rows.failed_range or ())
            if layout:
                starts = [min(block * layout[1], layout[0]) for block in starts]
        summary = (
            self.autotuner.technique_name,
            dispatcher.count() if dispatcher else len(rows.parts),
            dispatcher.imbalance() if dispatcher else 0.0,
        )
        writes = self._shared.writes_since(snapshot)
        findings = audit.findings(self._ranks.own_numbers) if audit else {}
        return _Share(starts, is_fast, frames, rows.error is not None, writes, findings, summary)

    def _join(self, shares: list[_Share], rows: chunks.OwnRows) -> Any:
        """Return the rows of all ranks in order, or raise the exception of the lowest range."""
        failed = [(share.starts, rank) for rank, share in enumerate(shares) if share.has_failed]
        if failed:
            _, rank = min(failed)
            error = rows.error if rank == self._ranks.rank else None
            error = error or remote_errors.unpack(shares[rank].frames, self._allows_pickle)
            where = (
                ", on iterations [{}, {})".format(*shares[rank].starts)
                if shares[rank].starts
                else ""
            )
            error.add_note(f"in rank {rank}{where}")
            raise error
        pieces: list[tuple[int, Any]] = []
        for rank, share in enumerate(shares):
            parts = (
                rows.parts if rank == self._ranks.rank and share.is_fast else self._unpack(share)
            )
            pieces += zip(share.starts, parts, strict=True)
        return join_rows([part for _, part in sorted(pieces, key=operator.itemgetter(0))])

    def _unpack(self, share: _Share) -> Any:
        if share.is_fast:
            return _fast.unpack(share.frames)
        # The arrays in a list go on to the user, who may write to them.
        frames = list(map(bytearray, share.frames))
        return pickle.loads(frames[0]) if self._allows_pickle else safe.unpack(frames)

    def _record(
        self, n: int, summary: Sequence[Any], dispatcher: Dispatcher | None, away_s: float
    ) -> CallRecord:
        if dispatcher is not None:
            return self.record(dispatcher, n, time.monotonic(), away_s)
        technique, count, imbalance = summary
        seconds = time.monotonic() - self.started_s
        if self._ranks.rank == 0:
            return self.autotuner.on_serial(n, seconds, count)
        labels = self._ranks.participants(self.caller_computes).labels
        return CallRecord(technique, n, labels, seconds, count, imbalance=imbalance)
