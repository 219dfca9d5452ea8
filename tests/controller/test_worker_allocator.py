"""These tests check how the agents' workers are shared among programs."""

import pytest

from joulepace.common.schema import Text, check
from joulepace.controller.node import Node
from joulepace.controller.worker_allocator import LAPSE_S, WorkerAllocator
from joulepace.wire.pool_messages import CHUNK_PROTOCOL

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


def lend(nodes, *requests):
    """Return the allocator and its answer to each request, given these nodes' `Hello`s."""
    allocator = WorkerAllocator("127.0.0.1")
    by_name = {greeting.name: Node(greeting.name, greeting) for greeting in nodes}
    for request in requests:
        allocator.on_borrow(request.offer.id.encode(), request, 0.0)
    allocator.share(list(by_name.values()))
    return allocator, [allocator.answer(request.offer.id.encode(), by_name) for request in requests]


MIXED = [hello("old", 2, chunk_protocol=1), hello("new", 1)]


def test_workers_go_only_to_programs_of_their_own_chunk_protocol():
    allocator, (new, old) = lend(MIXED, borrow("a"), borrow("b", chunk_protocol=1))
    assert (allocator.nodes_of(b"a"), allocator.nodes_of(b"b")) == (["new"], ["old"])
    assert (new.workers, new.offered, old.workers, old.offered) == (1, 1, 2, 2)
    assert new.problems == (
        "the workers on old run another release of joulepace than this program "
        f"(chunk protocol 1, not {CHUNK_PROTOCOL}); deploy or install the same joulepace on both",
    )
    assert "the workers on new run another release" in old.problems[0]


def test_a_program_that_has_enough_or_waits_its_turn_is_not_told_of_other_releases():
    _, (served, waiting) = lend(MIXED, borrow("a", most=1), borrow("b"))
    assert (served.workers, served.problems) == (1, ())
    assert (waiting.workers, waiting.offered, waiting.problems) == (0, 1, ())


def test_a_whole_fleet_of_another_release_is_one_problem_that_fits_a_message():
    fleet = [hello(f"{index:064}", 1, chunk_protocol=1) for index in range(50)]
    _, [lent] = lend(fleet, borrow("a"))
    [problem] = lent.problems
    assert (lent.workers, check("problem", Text, problem)) == (0, problem)
    assert "and 40 more run another release" in problem


def test_an_upgraded_agents_workers_are_lent_at_once():
    allocator, _ = lend(MIXED[:1], borrow("a"))
    assert allocator.loans_for("old") == ()
    assert allocator.share([Node("old", hello("old", 2))])
    assert [loan.workers for loan in allocator.loans_for("old")] == [2]
