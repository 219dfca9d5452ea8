"""Runs one call of a loop in simulated time, with the real dispatcher and modelled workers.

A worker's times are known as soon as it is sent a chunk, so its answers are queued at once, each
with the time at which it will arrive. `_call.pyi` documents the class.
"""

from heapq import heappop, heappush

from joulepace.pool.scheduling._chunker cimport Chunk

from joulepace.pool.scheduling._dispatcher import CALLER


cdef class SimulatedCall:
    cdef double _call_s, _receive_s, _send_s, _setup_s, _chunk_s, _piece_s
    cdef double _now_s, _away_s
    cdef const double[:] _cumulative_s
    cdef list _speeds, _delays_s
    # This has the time at which each worker is next free, or None until it has its first chunk.
    cdef list _free_s
    # This has the time at which each worker's latest message arrives.
    cdef list _last_arrival_s
    # This heap has the workers' messages as (arrival, sequence number, worker, the pieces' times).
    # A request for the next chunk has None for the times.
    cdef list _messages
    cdef long long _message_count, _delay_count
    cdef object _dispatcher
    cdef Chunk _callers_chunk

    def __init__(self, costs, list speeds, cumulative_s, list delays_s):
        self._call_s = costs.call_s
        self._receive_s = costs.receive_s
        self._send_s = costs.send_s
        self._setup_s = costs.setup_s
        self._chunk_s = costs.chunk_s
        self._piece_s = costs.piece_s
        self._speeds = speeds
        self._cumulative_s = cumulative_s
        self._delays_s = delays_s
        self._free_s = [None] * len(speeds)
        self._last_arrival_s = [0.0] * len(speeds)
        self._messages = []

    def run(self, dispatcher):
        self._dispatcher = dispatcher
        self._now_s = self._call_s
        self._assign()
        while not dispatcher.done:
            if self._callers_chunk is not None:
                self._compute_in_caller()
            else:
                self._receive()
        return self._now_s, self._away_s

    cdef _assign(self):
        cdef Chunk chunk
        for worker, chunk in self._dispatcher.assign(self._now_s):
            if worker == CALLER:
                self._callers_chunk = chunk
            else:
                self._now_s += self._send_s
                self._compute_in_worker(worker, chunk, self._now_s + self._next_delay_s())

    cdef _receive(self):
        """Wait for the next message, and pass it to the dispatcher."""
        cdef double arrival_s
        arrival_s, _, worker, times_s = heappop(self._messages)
        self._away_s += max(0.0, arrival_s - self._now_s)
        self._now_s = max(self._now_s, arrival_s) + self._receive_s
        if times_s is None:
            self._dispatcher.on_request(worker)
        else:
            self._dispatcher.on_result(worker, times_s, self._now_s)
        self._assign()

    cdef _compute_in_caller(self):
        """Compute the caller's own chunk, and answer the workers after each piece."""
        cdef double piece_s, piece_end_s
        times_s = self._piece_times_s(self._callers_chunk, self._speeds[CALLER])
        for piece_s in times_s:
            self._now_s += piece_s
            self._away_s += piece_s
            piece_end_s = self._now_s
            while self._messages and self._messages[0][0] <= piece_end_s:
                self._receive()
        self._callers_chunk = None
        self._now_s += self._chunk_s
        self._dispatcher.on_result(CALLER, times_s, self._now_s)
        self._assign()

    cdef _compute_in_worker(self, Py_ssize_t worker, Chunk chunk, double arrival_s):
        """Queue a worker's answers to a chunk that reaches it at `arrival_s`."""
        cdef double speed = self._speeds[worker], piece_s, end_s
        cdef list times_s = self._piece_times_s(chunk, speed)
        if self._free_s[worker] is None:
            end_s = arrival_s + self._setup_s / speed
        else:
            end_s = max(arrival_s, <double>self._free_s[worker])
        end_s += self._chunk_s / speed
        for piece_s in times_s:
            end_s += piece_s
        if chunk.asks_early:
            self._send_to_dispatcher(worker, end_s - times_s[-1], None)
            # The request is taken to cost half as much as handling a chunk.
            end_s += self._chunk_s / speed / 2
        self._send_to_dispatcher(worker, end_s, times_s)
        self._free_s[worker] = end_s

    cdef list _piece_times_s(self, Chunk chunk, double speed):
        cdef Py_ssize_t start = chunk.start, stop
        cdef list times_s = []
        for stop in chunk.bounds[1:]:
            times_s.append(
                (self._piece_s + self._cumulative_s[stop] - self._cumulative_s[start]) / speed
            )
            start = stop
        return times_s

    cdef double _next_delay_s(self) except -1:
        self._delay_count += 1
        return self._delays_s[self._delay_count % len(self._delays_s)]

    cdef _send_to_dispatcher(self, Py_ssize_t worker, double sent_s, list times_s):
        cdef double arrival_s = sent_s + self._next_delay_s()
        # One worker's messages keep their order.
        arrival_s = max(arrival_s, <double>self._last_arrival_s[worker])
        self._last_arrival_s[worker] = arrival_s
        self._message_count += 1
        heappush(self._messages, (arrival_s, self._message_count, worker, times_s))
