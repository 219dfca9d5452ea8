"""These tests check each message's answer and who may send it, without a process or a socket."""

from collections import Counter

import pytest

from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.traffic import Sample, Traffic
from joulepace.controller.sources.nginx import NginxSettings
from joulepace.controller.store.database import open_store
from joulepace.wire.agent_messages import Goodbye, Orders, Refused, Rejoin
from joulepace.wire.job_messages import Collect, Discard, JobSpec, Submit
from joulepace.wire.keys import Peer
from joulepace.wire.pool_messages import Borrow, Death, Lent, LoanReport, Profiles
from joulepace.wire.status import Forget, StatusQuery
from joulepace.wire.timeouts import Timeouts

from support.controller import MemoryController, borrow, hello, report

BLOG = ServiceConfig(
    name="blog",
    target_ms=80,
    policy="performance",
    nodes=("a",),
    nginx=NginxSettings("udp://127.0.0.1:1", "http://127.0.0.1:1"),
)
JOB_ID = "0123abcd"
SUBMIT = Submit(JOB_ID, b"", JobSpec(None, particles=101, steps=7))


@pytest.fixture
def start(tmp_path):
    with open_store(tmp_path / "state.db") as store:
        yield lambda **options: MemoryController(store, tmp_path, **options)


def let_decide(service):
    """Give a service enough samples for its first decision."""
    for now_s in range(0, 22, 2):
        service.on_sample(Sample(1, 0, 1, Traffic(Counter({5: 1}))), now_s, 1e9 + now_s)


def nodes_of(controller):
    [status] = controller.send("viewer", StatusQuery())
    return {node.name: node for node in status.nodes}


def test_an_agent_joins_reports_and_leaves(start):
    controller = start()
    assert controller.send("a", report()) == [Rejoin()]
    assert controller.send("a", hello("a")) == [Orders(None, 1.0)]
    controller.send("a", report())
    assert nodes_of(controller)["a"].power_w == 2
    assert controller.send("a", Goodbye()) == []
    assert not nodes_of(controller)["a"].online


def test_only_a_node_that_has_left_and_serves_nothing_is_forgotten(start):
    controller = start(services=[BLOG])
    controller.send("b", hello("board-b"))
    refusals = {"a": "belongs to blog", "board-b": "is online", "Board-b": 'mean "board-b"'}
    for name, why in refusals.items():
        assert why in controller.send("client", Forget(name))[0].reason
    controller.send("b", Goodbye())
    [status] = controller.send("client", Forget("board-b"))
    assert [node.name for node in status.nodes] == ["a"]
    assert not status.dropped_messages
    controller.send("b", hello("board-b"))
    assert nodes_of(controller)["board-b"].online


def test_a_node_may_be_forgotten_just_after_it_left_a_program(start):
    controller = start()
    controller.send("a", hello("a", workers=2))
    controller.send("program", borrow("p"))
    controller.send("a", Goodbye())
    controller.send("client", Forget("a"))
    answers = controller.send("program", borrow("p"))
    assert [answer.workers for answer in answers if isinstance(answer, Lent)][-1] == 0
    assert nodes_of(controller) == {}


def test_a_second_agent_of_one_name_and_a_report_that_does_not_fit_are_dropped(start):
    controller = start()
    controller.send("a", hello("a"))
    [refused] = controller.send("clone", hello("a", seat="other"))
    assert "another agent named a is online" in refused.reason
    assert controller.send("a", report(freqs_khz=(1, 2)), now_s=1) == []
    assert controller.listener.dropped == {"refused": 1, "malformed": 1}
    assert nodes_of(controller)["a"].power_w is None


def test_the_timeouts_pace_the_orders_and_take_a_silent_node_offline(start):
    timeouts = Timeouts(heartbeat_s=0.2, silence_s=1)
    controller = start(timeouts=timeouts)
    orders = Orders(None, 0.2, None, timeouts)
    assert controller.send("a", hello("a")) == [orders]
    assert [controller.send("a", report(), now_s) for now_s in (0.09, 0.1)] == [[], [orders]]
    assert controller.send("p", Borrow(None)) == [Lent(0, 0, "127.0.0.1", timeouts=timeouts)]
    controller.router.on_heartbeat(1.05)
    assert nodes_of(controller)["a"].online
    controller.router.on_heartbeat(1.15)
    assert controller.send("a", report(), 1.2) == [Rejoin()]


def test_a_services_choice_goes_out_at_once_and_is_withdrawn_at_the_end(start):
    controller = start(services=[BLOG])
    controller.send("a", hello("a"))
    [service] = controller.services
    let_decide(service)
    controller.router.send_orders(service.nodes, 0.1)
    controller.router.release_all()
    assert [orders.freqs_khz for orders in controller.received_by("a")] == [(2_000_000,), None]


def test_a_program_borrows_workers_hears_of_them_and_loses_them_with_its_connection(start):
    controller = start()
    controller.send("a", hello("a", workers=2))
    lent_nodes, _, lent = controller.send("p", borrow("p"))
    assert ([node.name for node in lent_nodes.nodes], lent.workers) == (["a"], 2)
    [orders] = controller.received_by("a")
    assert [loan.workers for loan in orders.loans] == [2]

    death = Death("token", "by SIGKILL")
    controller.send("a", report(loans=(LoanReport("p", (death,)),)), now_s=0.25)
    readings, lent = controller.received_by("p")
    assert [(reading.power_w, reading.span_s) for reading in readings.readings] == [(2, 0.25)]
    assert lent.deaths == (death,)

    controller.listener.closed_routes.add(b"p")
    controller.router.on_heartbeat(0.3)
    assert [orders.loans for orders in controller.received_by("a")] == [()]


def test_an_agent_of_the_first_release_is_governed_but_not_lent_to_a_later_program(start):
    controller = start(services=[BLOG])
    controller.send("a", hello("a", workers=2, chunk_protocol=1))
    let_decide(controller.services[0])
    lent = controller.send("p", borrow("p"))[-1]
    assert lent.workers == 0
    assert "the workers on a run another release" in lent.problems[0]
    orders = controller.received_by("a")[-1]
    assert (orders.freqs_khz, orders.loans) == ((2_000_000,), ())
    assert "another release" in nodes_of(controller)["a"].problems[0]


def test_profiles_are_answered_unless_the_program_wants_no_answer(start):
    controller = start()
    assert controller.send("p", Profiles("loop")) == [Profiles("loop")]
    assert controller.send("p", Profiles("loop", is_quiet=True)) == []


def test_a_job_is_held_until_it_is_discarded(start, tmp_path):
    controller = start(keys="keys")
    assert "no agent offers workers" in controller.send("c", SUBMIT)[0].reason
    controller.send("a", hello("a", workers=1))
    assert controller.send("c", SUBMIT) == controller.send("c", Collect(JOB_ID, b""))
    [status] = controller.send("viewer", StatusQuery())
    [job] = status.runs
    # The queue has tried the command that it was given.
    assert (job.state, str(tmp_path / "runner") in job.problem) == ("waiting", True)
    controller.send("c", Discard(JOB_ID, b""))
    assert "holds no run" in controller.send("c", Collect(JOB_ID, b""))[0].reason


@pytest.mark.parametrize(
    ("message", "allowed"),
    [
        (hello("peer"), {"agent"}),
        (hello("other"), set()),
        (report(), {"agent"}),
        (Goodbye(), {"agent"}),
        (StatusQuery(), {"viewer", "client", "controller"}),
        (Forget("gone"), {"client", "controller"}),
        (Borrow(None), {"client", "controller"}),
        (Profiles("loop"), {"client", "controller"}),
        (SUBMIT, {"client", "controller"}),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_each_role_may_send_only_its_own_messages(start, message, allowed):
    for role in ("agent", "viewer", "client", "controller"):
        controller = start(keys="keys")
        answers = controller.send("peer", message, peer=Peer("peer", role, "k" * 40))
        assert controller.listener.dropped["unauthorised"] == (0 if role in allowed else 1)
        if role not in allowed:
            assert [type(answer) for answer in answers] == [Refused]
            assert nodes_of(controller) == {}
