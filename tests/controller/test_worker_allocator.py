"""These tests check how the agents' workers are shared among programs."""

import pytest

from joulepace.controller.fleet import Node
from joulepace.controller.worker_allocator import LAPSE_S, WorkerAllocator

from support.controller import borrow, hello


def shares(allocator, workers):
    """Offer one node's workers, and return how many each program gets."""
    allocator.share([Node("node", hello("node", workers))])
    return {loan.offer.id: loan.workers for loan in allocator.loans_for("node")}


def lending_to(*limits):
    """Return an allocator that the programs a, b and c have asked, one second apart."""
    allocator = WorkerAllocator("127.0.0.1")
    for now_s, (program, most) in enumerate(zip("abc", limits, strict=False)):
        allocator.on_borrow(program.encode(), borrow(program, most), now_s)
    return allocator


@pytest.mark.parametrize(
    ("workers", "limits", "expected"),
    [
        (8, [None, None], {"a": 4, "b": 4}),
        (8, [None, 1, None], {"a": 4, "b": 1, "c": 3}),
        (8, [3], {"a": 3}),
        (2, [None, 1, 1], {"a": 1, "b": 1}),
    ],
)
def test_shares_are_equal_and_nobody_loses_their_last_worker(workers, limits, expected):
    assert shares(lending_to(*limits), workers) == expected


def test_a_silent_programs_workers_go_to_the_others():
    allocator = lending_to(None, None)
    allocator.expire(LAPSE_S + 0.5)
    assert shares(allocator, 8) == {"b": 8}
