from types import SimpleNamespace

import pytest

from joulepace.controller.worker_allocator import LAPSE_S, WorkerAllocator
from joulepace.wire.pool_messages import Borrow, Offer


def shares(lender, workers):
    lender.share([SimpleNamespace(name="node", hello=SimpleNamespace(workers=workers))])
    return {loan.offer.id: loan.workers for loan in lender.loans_for("node")}


def lending_to(*wishes):
    lender = WorkerAllocator("127.0.0.1")
    for at, (id, most) in enumerate(zip("abc", wishes, strict=False)):
        lender.on_borrow(id.encode(), Borrow(Offer(id, None, 1, "k" * 40), most), at)
    return lender


@pytest.mark.parametrize(
    ("workers", "wishes", "expected"),
    [
        (8, [None, None], {"a": 4, "b": 4}),
        (8, [None, 1, None], {"a": 4, "b": 1, "c": 3}),
        (8, [3], {"a": 3}),
        (2, [None, 1, 1], {"a": 1, "b": 1}),
    ],
)
def test_shares_are_equal_and_nobody_loses_their_last_worker(workers, wishes, expected):
    assert shares(lending_to(*wishes), workers) == expected


def test_a_silent_programs_workers_go_to_the_others():
    lender = lending_to(None, None)
    lender.expire(LAPSE_S + 0.5)
    assert shares(lender, 8) == {"b": 8}
