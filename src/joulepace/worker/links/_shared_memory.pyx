"""Two queues in shared memory between two processes, one for each direction.

A record is a count, that many sizes, and the frames. A count of 0 sends the reader back to the
start. The flags and positions are read and written in sequential order, so either the writer sees
that the reader sleeps, or the reader sees the record.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from joulepace.worker.clock cimport now_s

cdef extern from "<sched.h>" nogil:
    """
    static inline uint32_t load(uint32_t *at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }
    static inline uint32_t swap(uint32_t *at, uint32_t value) {
        return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST);
    }
    #if defined(__x86_64__) || defined(__i386__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ volatile("yield")
    #else
    #define relax()
    #endif

    /* The reader's cache still holds these lines. Where two cores share no cache, taking each line
       back makes a plain copy seven times as slow as one that goes past the caches. */
    #include <string.h>
    #ifdef __SSE2__
    #include <emmintrin.h>
    static void hand_over(char *to, const char *from, size_t size) {
        size_t at = 0;
        if (size >= 2048) {
            at = -(uintptr_t)to % 64;
            memcpy(to, from, at);
            for (size_t stop = size - (size - at) % 64; at < stop; at += 16)
                _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((__m128i *)(from + at)));
            _mm_sfence();
        }
        memcpy(to + at, from + at, size - at);
    }
    #else
    #define hand_over memcpy
    #endif
    """
    uint32_t load(uint32_t* at)
    uint32_t swap(uint32_t* at, uint32_t value)
    void relax()
    void hand_over(char* to, const char* source, size_t size)
    int sched_yield()

cdef enum:
    # An empty ring starts over beyond this, so that its pages stay few and in the cache.
    WARM = 1 << 15
    LINE = 64

MEMORY_BYTES = 2 * sizeof(Ring)
# A record of this size always fits an empty ring.
MOST_BYTES = CAPACITY // 2 - 8192
# After this long a spin offers its core to others, one of whom may be the process that it awaits.
cdef double SELFISH_S = 150e-6


cdef inline size_t lined(size_t size) noexcept nogil:
    return (size + LINE - 1) // LINE * LINE


@cython.final
cdef class Rings:
    def __cinit__(self, int descriptor, bint is_first):
        cdef void* memory = mmap(
            NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0
        )
        if memory == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self._memory = <Ring*>memory
        self._out, self._in = self._memory + is_first, self._memory + (not is_first)

    def __dealloc__(self):
        if self._memory:
            munmap(self._memory, 2 * sizeof(Ring))

    cpdef bint put(self, list frames) except -1:
        cdef Ring* ring = self._out
        cdef size_t count = len(frames), size = 4 * (count + 1), at
        for frame in frames:
            size += len(frame)
        size = lined(size)
        cdef size_t start = ring.written[0], taken = load(ring.taken)
        if start < taken:
            if start + size >= taken:
                return False
        elif start + size >= CAPACITY or (start == taken and start > WARM and size < taken):
            if size >= taken:
                return False
            (<uint32_t*>(ring.data + start))[0] = 0
            start = 0
        cdef uint32_t* head = <uint32_t*>(ring.data + start)
        cdef char* to = <char*>(head + count + 1)
        cdef Py_buffer view
        head[0] = count
        for at in range(count):
            frame = frames[at]
            head[at + 1] = len(frame)
            PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
            hand_over(to, <char*>view.buf, head[at + 1])
            PyBuffer_Release(&view)
            to += head[at + 1]
        swap(ring.written, start + size)
        return True

    cpdef bint reader_sleeps(self) except -1:
        return load(self._out.asleep) != 0 and swap(self._out.asleep, 0) != 0

    cpdef list take(self):
        cdef Ring* ring = self._in
        cdef size_t start = ring.taken[0], at
        if load(ring.written) == start:
            return None
        if not (<uint32_t*>(ring.data + start))[0]:
            start = 0
        cdef uint32_t* head = <uint32_t*>(ring.data + start)
        cdef char* source = <char*>(head + head[0] + 1)
        frames = [PyBytes_FromStringAndSize(source, head[1])]
        source += head[1]
        for at in range(2, <size_t>head[0] + 1):
            frames.append(PyByteArray_FromStringAndSize(source, head[at]))
            source += head[at]
        swap(ring.taken, lined(source - ring.data))
        return frames


@cython.final
cdef class Inboxes:
    def __cinit__(self, rings):
        cdef Rings each
        self._owners = list(rings)
        self._rings = <Ring**>PyMem_Malloc(len(self._owners) * sizeof(Ring*))
        if not self._rings:
            raise MemoryError
        for each in self._owners:
            self._rings[self._count] = each._in
            self._count += 1

    def __dealloc__(self):
        PyMem_Free(self._rings)

    cdef bint _has_mail(self, int at) noexcept nogil:
        return load(self._rings[at].written) != self._rings[at].taken[0]

    cdef bint _any_has_mail(self) noexcept nogil:
        cdef int at
        for at in range(self._count):
            if self._has_mail(at):
                return True
        return False

    cpdef list with_mail(self, double spin_s):
        cdef double started_s, spun_s = 0
        cdef int at
        if spin_s > 0 and not self._any_has_mail():
            with nogil:
                started_s = now_s()
                while spun_s < spin_s and not self._any_has_mail():
                    if spun_s < SELFISH_S:
                        relax()
                    else:
                        sched_yield()
                    spun_s = now_s() - started_s
        return [at for at in range(self._count) if self._has_mail(at)]

    def doze(self, bint asleep):
        cdef int at
        for at in range(self._count):
            swap(self._rings[at].asleep, asleep)
        return not self._any_has_mail()
