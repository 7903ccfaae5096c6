# A prefetch goes to the second-level cache, which keeps several times more misses in flight than
# the first. But some processors drop those that also miss the TLB. So where it matters a tight
# loop of real loads follows, except on Intel's, where it was measured to be only a delay.

from libc.stdint cimport uint32_t


cdef extern from "cpu.h" nogil:
    """
    #include <stdint.h>
    static inline void rm_prefetch(const void *address) {
        __builtin_prefetch(address, 0, 2);
        __asm__ volatile("");  /* GCC deletes a function that only prefetches */
    }
    static inline void rm_touch(const void *address) { (void)*(const volatile char *)address; }
    #ifndef RM_CHECKED  /* a checked build tests the loads anywhere */
    #define rm_drops_prefetches() (!rm_cpu_has(RM_CPU_INTEL))
    #else
    #define rm_drops_prefetches() 1
    #endif
    #define rm_needs_both() rm_cpu_has(RM_CPU_ZEN5)
    """
    void prefetch "rm_prefetch"(const void* address) noexcept
    bint drops_prefetches "rm_drops_prefetches"() noexcept
    # Whether prefetches pay even where loads of the same lines follow. On a Zen 3 they only cost.
    bint needs_both "rm_needs_both"() noexcept
    void touch "rm_touch"(const void* address) noexcept

cdef enum:
    CACHED_SAMPLES = 2048  # what is loaded ahead for more is out of the cache before it is used


cdef inline void prefetch_span(const char* start, size_t size) noexcept nogil:
    """Start loading every cache line of a short span, with no branch on its alignment."""
    cdef size_t offset = 0
    while offset < size:
        prefetch(start + offset)
        offset += 64
    prefetch(start + size - 1)
