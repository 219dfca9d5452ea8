"""The relay: one process on a node, which holds the connection of all its workers to one pool.

The agent starts it, and hands it a socket for each worker. It reaches those through shared memory,
as a local pool would, so what several of them need crosses the network once. It runs no body.
"""

import contextlib
import dataclasses
import itertools
import resource
import select
import socket
import time
from collections import Counter
from collections.abc import Callable

from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.worker.config import GREETING_BYTES, GREETING_RETRY_S, LEAVING_S, Recall, RelayConfig
from joulepace.worker.links._shared_memory import SPIN_S, Channel, ChannelPoller
from joulepace.worker.links.tcp import WorkerSocket
from joulepace.worker.node.batches import RELAY_LANE, Inbox, Outbox
from joulepace.worker.node.shared_call import SharedCall
from joulepace.worker.protocol._packets import (
    NO_PAYLOAD,
    Batch,
    ChunkResult,
    ChunkTask,
    LoopMessage,
    Payload,
    Received,
)
from joulepace.worker.protocol.messages import FROM_WORKER, EndCall, Failure, Gone, Ready, ShareOut

# While workers are leaving, the relay looks this often whether their program is still there.
LEAVING_CHECK_S = 0.25


class Relay:
    """Passes messages between a pool and a node's workers, and shares out the node's own chunks."""

    def __init__(self, link: WorkerSocket, agent: socket.socket) -> None:
        self._link = link
        self._agent = agent
        self._inbox = Inbox()
        self._outbox = Outbox(peer_keeps_payloads=False)
        self._lanes = itertools.count(RELAY_LANE + 1)
        self._channels: dict[int, Channel] = {}
        self._lanes_by_fd: dict[int, int] = {}
        self._poller = ChannelPoller([], [])
        self._backlogged: set[Channel] = set()
        # The agent's greeting for each worker waits in the first until the worker has started, and
        # is repeated from the second until the pool has answered.
        self._starting: dict[int, Ready] = {}
        self._unanswered: dict[int, Ready] = {}
        self._greeting_due_s = 0.0
        self._call: SharedCall | None = None
        # So many ranges that a worker still has to answer belong to no present call.
        self._abandoned = Counter[int]()
        self._lanes_by_token: dict[str, int] = {}
        # Each worker has so many chunks still to answer. Those that are recalled get no more.
        self._held = Counter[int]()
        self._recalled: set[int] = set()
        self._is_retired = False
        self._sockets = select.epoll()
        self._sockets.register(agent, select.EPOLLIN)
        self._link_fd = link.fileno()
        self._sockets.register(self._link_fd, select.EPOLLIN)
        self._has_input = link.is_readable()

    def run(self) -> None:
        """Serve until the agent has closed its socket, and the last worker has left."""
        while self._channels or not self._is_retired:
            self._turn()
            # No worker need finish a chunk for a program that is gone.
            if (self._recalled or self._is_retired) and self._link.is_broken():
                return
        self._link.finish(LEAVING_S)

    def _turn(self) -> None:
        readable = self._wait()
        for received in self._poller.receive(0.0):
            self._on_workers_message(received)
        for descriptor in readable:
            if descriptor in self._lanes_by_fd:
                self._read_socket(self._lanes_by_fd[descriptor])
        if self._agent.fileno() in readable:
            self._on_agents_message()
        # ZeroMQ's descriptor tells only of changes, which a send may have taken in already.
        if self._link_fd in readable:
            self._has_input = self._link.is_readable()
        while self._has_input:
            batch, frames = self._link.receive()
            if isinstance(batch, Batch):
                for entry in self._inbox.open(batch, frames):
                    self._on_pools_message(*entry)
            self._has_input = self._link.is_readable()
        if self._call:
            self._call.proceed()
        for channel in self._backlogged:
            channel.flush()
        self._backlogged = {channel for channel in self._backlogged if channel.has_backlog}
        if self._unanswered and time.monotonic() > self._greeting_due_s:
            self._greeting_due_s = time.monotonic() + GREETING_RETRY_S
            for lane, greeting in self._unanswered.items():
                self._outbox.add(lane, greeting)
        if self._outbox.entries:
            self._link.send(*self._outbox.take())
            self._has_input = self._link.is_readable()

    def _wait(self) -> list[int]:
        """Sleep until there is something to do, and return the readable descriptors."""
        timeout_s = LEAVING_CHECK_S if self._recalled else GREETING_RETRY_S
        timeout_s = SPIN_S if self._backlogged else timeout_s
        may_sleep = self._poller.set_sleeping(True) and not self._has_input
        events = self._sockets.poll(timeout_s if may_sleep else 0)
        self._poller.set_sleeping(False)
        return [descriptor for descriptor, _ in events]

    def _on_agents_message(self) -> None:
        encoded, descriptors, _, _ = socket.recv_fds(self._agent, GREETING_BYTES, 1)
        if not encoded:
            self._is_retired = True
            self._sockets.unregister(self._agent)
            return
        message = decode(encoded, [Ready, Recall])
        if isinstance(message, Ready):
            self._add_worker(message, descriptors[0])
        elif isinstance(message, Recall) and message.token in self._lanes_by_token:
            lane = self._lanes_by_token[message.token]
            # This waits behind the chunks that the worker holds.
            self._send(lane, EndCall(final=True), NO_PAYLOAD)
            self._recalled.add(lane)

    def _add_worker(self, greeting: Ready, descriptor: int) -> None:
        # A worker may have been ended before it got this far.
        with contextlib.suppress(ConnectionError):
            channel = Channel.create_on(socket.socket(fileno=descriptor), FROM_WORKER)
            lane = self._lanes_by_fd[channel.socket.fileno()] = next(self._lanes)
            self._channels[lane] = channel
            self._lanes_by_token[greeting.token] = lane
            self._starting[lane] = dataclasses.replace(greeting, chunk_protocol=CHUNK_PROTOCOL)
            self._sockets.register(channel.socket, select.EPOLLIN)
            self._poller = ChannelPoller(self._channels.values(), self._channels)

    def _read_socket(self, lane: int) -> None:
        channel = self._channels[lane]
        try:
            channel.read_socket()
        except EOFError:
            for received in self._poller.receive(0.0):
                self._on_workers_message(received)
            del self._channels[lane], self._lanes_by_fd[channel.socket.fileno()]
            self._sockets.unregister(channel.socket)
            self._backlogged.discard(channel)
            self._starting.pop(lane, None)
            self._unanswered.pop(lane, None)
            self._poller = ChannelPoller(self._channels.values(), self._channels)
            channel.close()
            is_clean = not self._held.pop(lane, 0) and lane in self._recalled
            self._recalled.discard(lane)
            self._lanes_by_token = {
                token: other for token, other in self._lanes_by_token.items() if other != lane
            }
            self._outbox.add(lane, Gone(is_clean))

    def _on_workers_message(self, received: Received) -> None:
        lane, message = received.worker, received.message
        if isinstance(message, ChunkResult | Failure):
            self._held[lane] -= 1
            if self._abandoned[lane]:
                self._abandoned[lane] -= 1
                return
            if self._call and self._call.queue.is_running(lane):
                self._call.on_answer(lane, message, received.frames)
                return
        elif isinstance(message, Ready):
            message = self._unanswered[lane] = self._starting.pop(lane)
            self._greeting_due_s = time.monotonic() + GREETING_RETRY_S
        self._outbox.add(lane, message, Payload(received.frames))

    def _on_pools_message(self, lane: int, message: LoopMessage, payload: Payload) -> None:
        if lane > RELAY_LANE:
            self._unanswered.pop(lane, None)
            self._send(lane, message, payload)
        elif isinstance(message, ShareOut | EndCall):
            self._end_call()
            if isinstance(message, ShareOut):
                self._call = SharedCall(lane, message, self._send, self._outbox)
        elif isinstance(message, ChunkTask) and self._call and lane == self._call.lane:
            self._call.on_task(message, payload)

    def _end_call(self) -> None:
        if self._call:
            self._abandoned.update(self._call.queue.running_workers())
            self._call = None

    def _send(self, lane: int, message: LoopMessage, payload: Payload) -> None:
        channel = self._channels.get(lane)
        if not channel or lane in self._recalled:
            return
        if type(message) is ChunkTask:
            self._held[lane] += 1
        if not channel.send(message, payload):
            self._backlogged.add(channel)


def serve_as_relay(
    config: RelayConfig, agent: socket.socket, on_started: Callable[[], None]
) -> None:
    """Relay for the pool that the configuration names."""
    # Each worker, and each large payload that is kept, takes a descriptor.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    link = WorkerSocket(config.endpoint, config.identity, config.timeouts)
    with contextlib.closing(link):
        on_started()
        Relay(link, agent).run()
