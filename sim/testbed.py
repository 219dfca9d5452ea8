"""The live testbed: HAProxy, back ends, agents, a controller and clients, all on loopback."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from joulepace.controller.governor.traffic import Objective
from joulepace.sim import haproxy
from joulepace.sim.children import free_port
from joulepace.sim.clients import Clients
from joulepace.sim.load import Load
from joulepace.sim.rig import PYTHON_MODULE, Rig, open_rig
from joulepace.sim.score import Energy, Score, Scorecard
from joulepace.wire.messages import LearnedState


@dataclass(frozen=True)
class Plan:
    load: Load
    objective: Objective
    interval_s: float
    nodes: int
    open_loop: bool
    use_log: bool
    freqs_mhz: Sequence[float] | None
    seed: int


@dataclass(frozen=True)
class Outcome:
    policy: str
    whole: Score
    last_third: Score
    # In the interval that holds the highest load.
    peak_latency_ms: float | None
    learned: tuple[LearnedState, ...]


def run_testbed(plan: Plan, policy: str, progress: Callable[[float], object]) -> Outcome:
    """Run one policy from a blank state. `progress` gets the seconds replayed so far."""
    program = haproxy.find_haproxy()
    load = plan.load
    scorecard = Scorecard(plan.objective, plan.interval_s)
    service = {
        "policy": policy,
        "target_ms": plan.objective.target_ms,
        "statistic": plan.objective.statistic,
        "interval_s": plan.interval_s,
        "freqs_mhz": plan.freqs_mhz,
        # Open-loop clients keep spare connections, whose number says nothing about the load.
        "load": "requests" if plan.open_loop else "connections",
    }
    with open_rig(plan.nodes) as rig:
        port = _start_site(rig, program, plan.seed)
        with rig.controller(service, plan.use_log):
            start, turn, end = asyncio.run(_replay(plan, rig, port, scorecard, progress))
            learned = rig.status().services[0].learned
    peak_step = load.rates_rps.index(max(load.rates_rps))
    return Outcome(
        policy,
        whole=scorecard.score(0, load.duration_s, start, end),
        last_third=scorecard.score(load.duration_s * 2 / 3, load.duration_s, turn, end),
        peak_latency_ms=scorecard.latency_ms_at((peak_step + 0.5) * load.step_s),
        learned=learned,
    )


def _start_site(rig: Rig, program: str, seed: int) -> int:
    """Returns HAProxy's port."""
    with contextlib.ExitStack() as stack:
        # Listening before the back ends exist, so that no early request is refused.
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in rig.names]
        descriptors = [each.fileno() for each in listeners]
        nodes = [word for pair in zip(descriptors, rig.state_dirs, strict=True) for word in pair]
        command = [*PYTHON_MODULE, "joulepace.sim.backends", seed, *nodes]
        rig.children.start("backends", command, pass_fds=descriptors)
        server_ports = [each.getsockname()[1] for each in listeners]
    port = free_port()
    path = rig.folder / "haproxy.cfg"
    path.write_text(haproxy.configuration(port, rig.stats_socket.name, rig.log_port, server_ports))
    rig.children.start("haproxy", [program, "-db", "-f", path])
    return port


async def _replay(
    plan: Plan, rig: Rig, port: int, scorecard: Scorecard, progress: Callable[[float], object]
) -> list[Energy]:
    """Returns the energy so far at the start, at two thirds and at the end."""
    duration_s = plan.load.duration_s
    energies = [rig.energy()]
    clients = Clients(port, plan.load, scorecard, Random(plan.seed))
    load_task = asyncio.create_task(clients.run_open() if plan.open_loop else clients.run_closed())
    for mark_s in (duration_s * 2 / 3, duration_s):
        while clients.now_s < mark_s:
            await clients.sleep_until(min(mark_s, clients.now_s + 0.5))
            rig.children.check()
            progress(clients.now_s)
        energies.append(await asyncio.to_thread(rig.energy))
    await load_task
    return energies
