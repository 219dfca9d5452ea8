"""The controller's parts wired together in memory, with no socket, thread or clock."""

from collections import Counter, defaultdict
from random import Random

from joulepace.controller.arbiter import Arbiter
from joulepace.controller.config import Config
from joulepace.controller.fleet import Fleet
from joulepace.controller.jobs import JobQueue
from joulepace.controller.pool_service import PoolService
from joulepace.controller.power.switches import PowerSwitches
from joulepace.controller.power_monitor import PowerMonitor
from joulepace.controller.problems import Problems
from joulepace.controller.router import Router
from joulepace.controller.service import Service, ServiceContext
from joulepace.controller.service_set import ServiceSet
from joulepace.controller.status import StatusReporter
from joulepace.controller.store.energy_ledger import EnergyLedger
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.wire.agent_messages import ClusterInfo, Hello, Report
from joulepace.wire.codec import decode, encode
from joulepace.wire.node_info import CoreKind, Hardware
from joulepace.wire.pool_messages import CHUNK_PROTOCOL, Borrow, Offer
from joulepace.wire.sockets import Envelope
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

FREQS_KHZ = (600_000, 1_200_000, 2_000_000)
CLUSTERS = (ClusterInfo("big", (0, 1), FREQS_KHZ, FREQS_KHZ),)
HARDWARE = Hardware((CoreKind("big", (0,), 2, FREQS_KHZ),))


def hello(name, workers=0, hardware=HARDWARE, chunk_protocol=CHUNK_PROTOCOL, seat="seat"):
    """Return the `Hello` of a node with one cluster."""
    return Hello(
        name,
        seat,
        "run",
        "board",
        "measured",
        CLUSTERS,
        workers,
        hardware=hardware if workers else None,
        chunk_protocol=chunk_protocol,
    )


def report(freqs_khz=(2_000_000,), loans=()):
    """Return a report of 2 W from a node with one cluster."""
    return Report(2.0, 10.0, 0.0, (), freqs_khz, (0.5,), None, False, (), loans)


def borrow(program, most=None, chunk_protocol=CHUNK_PROTOCOL, **freqs_khz):
    """Return a program's request for workers, and for a frequency on the named nodes."""
    return Borrow(Offer(program, None, 1, "k" * 40), most, (), freqs_khz, chunk_protocol)


def lone_service(config, fleet, store, watch_only=False):
    """Return a running service that has a fleet's nodes to itself."""
    arbiter = Arbiter(WorkerAllocator("127.0.0.1"), DEFAULT_TIMEOUTS, watch_only, 0.0)
    context = ServiceContext(fleet, arbiter, store, PowerSwitches(), watch_only)
    service = Service(config, context, Random(0))
    service.reconfigure(config)
    arbiter.set_services([service.governor])
    return service


class FakeListener:
    """Keeps what is sent on each route, after a trip through the codec."""

    def __init__(self):
        self.sent = defaultdict(list)
        self.dropped = Counter()
        self.closed_routes = set()

    def send(self, route, message):
        if route in self.closed_routes:
            return False
        self.sent[route].append(decode(encode(message), [type(message)]))
        return True

    def drop(self, why, detail):
        self.dropped[why] += 1


class MemoryController:
    """A router with everything behind it. A peer's route is its name."""

    def __init__(
        self, store, folder, services=(), timeouts=DEFAULT_TIMEOUTS, keys=None, budgets=()
    ):
        self.listener = FakeListener()
        fleet = Fleet((), EnergyLedger(), timeouts)
        allocator = WorkerAllocator("127.0.0.1", timeouts)
        self.arbiter = arbiter = Arbiter(allocator, timeouts, watch_only=False, now_s=0.0)
        switches, problems = PowerSwitches(), Problems("controller")
        self.service_set = ServiceSet(ServiceContext(fleet, arbiter, store, switches), Random(0))
        self.power = PowerMonitor(fleet, arbiter, self.service_set, switches, problems)
        self.reload(services, budgets)
        pool_service = PoolService(self.listener, fleet, store, allocator, arbiter)
        # No such program exists, so a job stays queued.
        jobs = JobQueue(folder / "runs", [str(folder / "runner")], "tcp://127.0.0.1:1", keys, fleet)
        self.reporter = StatusReporter(
            fleet, arbiter, self.service_set, self.power, jobs, problems, self.listener.dropped
        )
        self.router = Router(
            self.listener, fleet, self.service_set, arbiter, pool_service, jobs, self.reporter
        )

    @property
    def services(self):
        return list(self.service_set.active.values())

    def reload(self, services=(), budgets=()):
        config = Config(service=tuple(services), budget=tuple(budgets))
        self.service_set.apply(config)
        self.power.configure(config)

    def send(self, sender, message, now_s=0.0, peer=None):
        """Deliver a message, and return what its sender gets in response."""
        self.received_by(sender)
        self.router.on_message(Envelope(message, sender.encode(), peer), now_s)
        return self.received_by(sender)

    def received_by(self, name):
        """Return what a peer has been sent since the last look."""
        return self.listener.sent.pop(name.encode(), [])
