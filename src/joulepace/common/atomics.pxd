# Operations on a word that several threads or processes share. All are sequentially consistent.

from libc.stdint cimport uint32_t

cdef extern from "<sched.h>" nogil:
    """
    #include <stdint.h>
    static inline uint32_t load(uint32_t *word) {
        return __atomic_load_n(word, __ATOMIC_SEQ_CST);
    }
    static inline uint32_t swap(uint32_t *word, uint32_t value) {
        return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
    }
    #define compare_and_swap __sync_bool_compare_and_swap
    #if defined(__x86_64__) || defined(__i386__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ volatile("yield")
    #else
    #define relax()
    #endif
    """
    uint32_t load(uint32_t* word)
    uint32_t swap(uint32_t* word, uint32_t value)
    bint compare_and_swap(uint32_t* word, uint32_t expected, uint32_t value)
    # This tells the processor that the thread is spinning.
    void relax()
    int sched_yield()
