"""Lets all ranks of an MPI job know the power of all its nodes.

The first rank on each node reads its sensors, through a local agent, so no node is counted twice.
A thread of each rank then takes part in one small reduction after another.
"""

import atexit
import math
import queue
import threading
import time
from typing import Any

import numpy as np

from joulepace.pool.energy.local_agent import LocalAgent
from joulepace.pool.energy.node_link import NodeLink, NodeListener
from joulepace.wire.codec import Message
from joulepace.wire.node_info import Basis, Hardware, LentNode, Reading
from joulepace.wire.pool_messages import LentNodes, Readings
from joulepace.worker.links.mpi import allgather_data, load_mpi

ROUND_S = 0.1
POLL_S = 0.01
# The threads of all ranks end together, a round or two after any one has asked for that.
STOP_WAIT_S = 5.0


class _OwnNode:
    """Listens to the local agent, and keeps its readings until the next round."""

    def __init__(self) -> None:
        self.basis: Basis | None = None
        self.why_no_readings = ""
        self._readings: queue.SimpleQueue[Reading] = queue.SimpleQueue()

    def on_message(self, message: Message) -> None:
        if isinstance(message, LentNodes):
            self.basis = message.nodes[0].basis
        elif isinstance(message, Readings):
            self._readings.put(message.readings[0])

    def freqs_khz(self) -> dict[str, tuple[int, ...]]:
        return {}

    def on_no_readings(self, reason: str) -> None:
        self.basis, self.why_no_readings = None, reason

    def take(self) -> tuple[float, float, float]:
        """Return the oldest reading's power, span and refresh time. Without one, the span is 0."""
        if self._readings.empty():
            return 0.0, 0.0, 0.0
        reading = self._readings.get()
        power_w = math.nan if reading.power_w is None else reading.power_w
        return power_w, reading.span_s, reading.refresh_s


class JobSensors:
    """Every rank makes one of these at the same time."""

    def __init__(self, comm: Any) -> None:
        mpi = load_mpi()
        self._listeners: list[NodeListener] = []
        self._own = _OwnNode()
        self._agent: LocalAgent | None = None
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._latest: dict[str, Reading] = {}
        hosts = allgather_data(comm, mpi.Get_processor_name())
        self._names = list(dict.fromkeys(hosts))
        self._own_index = self._names.index(hosts[comm.rank])
        if hosts.index(hosts[comm.rank]) == comm.rank:
            self._start_agent(has_threads=mpi.Query_thread() == mpi.THREAD_MULTIPLE)
        found = allgather_data(comm, (self._own.basis, self._own.why_no_readings))
        bases = [found[hosts.index(name)][0] for name in self._names]
        self._why_no_readings = None if any(bases) else found[0][1]
        self._nodes = tuple(
            LentNode(name, "", basis, Hardware())
            for name, basis in zip(self._names, bases, strict=True)
        )
        if any(bases):
            self._start_thread(comm.Dup())

    def attach(self, listener: NodeListener) -> None:
        """Tell a listener of the nodes, and of their readings from now on."""
        if self._why_no_readings:
            listener.on_no_readings(self._why_no_readings)
        else:
            listener.on_message(LentNodes(self._nodes))
            listener.on_message(Readings(tuple(self._latest.copy().values())))
        self._listeners.append(listener)

    def detach(self, listener: NodeListener) -> None:
        self._listeners.remove(listener)

    def close(self) -> None:
        """End the readings, on all ranks."""
        self._is_stopping = True
        atexit.unregister(self.close)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(STOP_WAIT_S)
        if self._agent:
            self._agent.close()

    def _start_agent(self, has_threads: bool) -> None:
        if has_threads:
            self._agent = LocalAgent(1, steers=False)
            self._agent.start(self._own)
        else:
            self._own.on_no_readings("energy is unknown, since MPI was started without threads")

    def _start_thread(self, comm: Any) -> None:
        self._exchange(comm)
        self._thread = threading.Thread(
            target=self._run, args=[comm], name="joulepace", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)
        # This is MPI's way to be called before a program's own MPI_Finalize.
        mpi = load_mpi()
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.close()), True)

    def _run(self, comm: Any) -> None:
        while self._exchange(comm):
            time.sleep(ROUND_S)
        comm.Free()

    def _exchange(self, comm: Any) -> bool:
        """Share the nodes' new readings, and return False if any rank wants to stop."""
        table = np.zeros((len(self._names) + 1, 3))
        table[self._own_index] = self._own.take()
        table[-1] = self._is_stopping
        request = comm.Iallreduce(load_mpi().IN_PLACE, table)
        while not request.Test():
            time.sleep(POLL_S)
        readings = [
            Reading(name, None if math.isnan(power_w) else power_w, span_s, refresh_s)
            for name, (power_w, span_s, refresh_s) in zip(self._names, table.tolist(), strict=False)
            if span_s
        ]
        self._latest.update({reading.node: reading for reading in readings})
        for listener in self._listeners.copy():
            listener.on_message(Readings(tuple(readings)))
        return not table[-1, 0]


class SensorLink(NodeLink):
    """Links one pool to a job's sensors, which may be its own or may serve later pools too."""

    def __init__(self, sensors: JobSensors, owns_sensors: bool) -> None:
        self._sensors = sensors
        self._owns_sensors = owns_sensors
        self._listener: NodeListener | None = None

    def start(self, listener: NodeListener) -> None:
        self._listener = listener
        self._sensors.attach(listener)

    def close(self) -> None:
        if self._listener:
            self._sensors.detach(self._listener)
        if self._owns_sensors:
            self._sensors.close()
