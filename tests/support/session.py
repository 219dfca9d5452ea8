"""An agent's parts wired together as its daemon does, with no socket, thread or watchdog."""

from joulepace.agent.batch_control import BatchControl
from joulepace.agent.ceiling import Ceiling
from joulepace.agent.cgroup_meter import CgroupMeter
from joulepace.agent.idle_group import IdleGroup
from joulepace.agent.limit_keeper import LimitKeeper
from joulepace.agent.load_gauge import LoadGauge
from joulepace.agent.session import Parts
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.worker_supervisor import WorkerSupervisor


class FakeLink:
    endpoint = "tcp://controller:5570"

    def __init__(self):
        self.sent = []
        self.rebuilt = 0

    def send(self, message):
        self.sent.append(message)

    def rebuild(self):
        self.rebuilt += 1

    def no_answer_advice(self):
        return "no answer"


def parts_for(board, root, state_dir, lease, supervisor=None, gauge=None, now_s=0.0):
    """Return the parts of a session, after the recovery that an agent starts with."""
    supervisor = supervisor or WorkerSupervisor([], "n", "127.0.0.1", has_keys=False, user=None)
    telemetry = Telemetry(board)
    ceiling = Ceiling.of_machine(board.clusters, root, state_dir)
    ceiling.recover()
    ceiling.take_over()
    lease.recover()
    return Parts(
        lease,
        telemetry,
        supervisor,
        BatchControl(supervisor, IdleGroup(root, None, may_write=False)),
        LimitKeeper(ceiling, lease, gauge or LoadGauge(board, telemetry), now_s),
        CgroupMeter(root),
    )
