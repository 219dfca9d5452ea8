"""One call of a loop in simulated time: the mail between the real dispatcher and its workers."""

from heapq import heappop, heappush

from joulepace.pool.scheduling._chunker cimport Chunk

from joulepace.pool.scheduling._dispatcher import CALLER


cdef class Call:
    cdef double _call_s, _receive_s, _send_s, _briefing_s, _chunk_s, _piece_s
    cdef double _now_s, _away_s
    cdef const double[:] _before_s
    cdef list _speeds, _delays_s, _free_s, _last_mail_s
    # (arrival, order, worker, the pieces' times or else None for an early request)
    cdef list _mail
    cdef long long _posted, _delayed
    cdef object _dispatcher
    cdef Chunk _own

    def __init__(self, costs, list speeds, before_s, list delays_s):
        self._call_s, self._receive_s, self._send_s = costs.call_s, costs.receive_s, costs.send_s
        self._briefing_s, self._chunk_s = costs.briefing_s, costs.chunk_s
        self._piece_s = costs.piece_s
        self._speeds, self._before_s, self._delays_s = speeds, before_s, delays_s
        # When each worker is next free. None until it has the arguments.
        self._free_s = [None] * len(speeds)
        self._last_mail_s = [0.0] * len(speeds)
        self._mail = []

    def run(self, dispatcher):
        self._dispatcher, self._now_s = dispatcher, self._call_s
        self._assign()
        while not dispatcher.done:
            if self._own is not None:
                self._compute_own()
            else:
                self._hear()
        return self._now_s, self._away_s

    cdef _assign(self):
        cdef Chunk chunk
        for worker, chunk in self._dispatcher.assign(self._now_s):
            if worker == CALLER:
                self._own = chunk
            else:
                self._now_s += self._send_s
                self._compute(worker, chunk, self._now_s + self._delay_s())

    cdef _hear(self):
        cdef double arrival_s
        arrival_s, _, worker, times_s = heappop(self._mail)
        self._away_s += max(0.0, arrival_s - self._now_s)
        self._now_s = max(self._now_s, arrival_s) + self._receive_s
        if times_s is None:
            self._dispatcher.on_request(worker)
        else:
            self._dispatcher.on_result(worker, times_s, self._now_s)
        self._assign()

    cdef _compute_own(self):
        cdef double piece_s, until_s
        times_s = self._times_s(self._own, self._speeds[CALLER])
        for piece_s in times_s:
            self._now_s += piece_s
            self._away_s += piece_s
            until_s = self._now_s
            while self._mail and self._mail[0][0] <= until_s:
                self._hear()
        self._own = None
        self._now_s += self._chunk_s
        self._dispatcher.on_result(CALLER, times_s, self._now_s)
        self._assign()

    cdef list _times_s(self, Chunk chunk, double speed):
        cdef Py_ssize_t start = chunk.start, stop
        cdef list times_s = []
        for stop in chunk.bounds[1:]:
            times_s.append((self._piece_s + self._before_s[stop] - self._before_s[start]) / speed)
            start = stop
        return times_s

    cdef _compute(self, Py_ssize_t worker, Chunk chunk, double arrival_s):
        cdef double speed = self._speeds[worker], piece_s, end_s
        cdef list times_s = self._times_s(chunk, speed)
        if self._free_s[worker] is None:
            end_s = arrival_s + self._briefing_s / speed
        else:
            end_s = max(arrival_s, <double>self._free_s[worker])
        end_s += self._chunk_s / speed
        for piece_s in times_s:
            end_s += piece_s
        if chunk.asks_early:
            self._post(worker, end_s - times_s[-1], None)
            end_s += self._chunk_s / speed / 2
        self._post(worker, end_s, times_s)
        self._free_s[worker] = end_s

    cdef double _delay_s(self) except -1:
        self._delayed += 1
        return self._delays_s[self._delayed % len(self._delays_s)]

    cdef _post(self, Py_ssize_t worker, double sent_s, list times_s):
        # One worker's messages keep their order.
        cdef double arrival_s = max(sent_s + self._delay_s(), <double>self._last_mail_s[worker])
        self._last_mail_s[worker] = arrival_s
        self._posted += 1
        heappush(self._mail, (arrival_s, self._posted, worker, times_s))
