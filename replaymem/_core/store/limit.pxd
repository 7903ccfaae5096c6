# The rate limit: says whose turn it is, and wakes the other side. Needs the ring's lock.
#
# Both sides judge by one balance, so they never wait at once.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t

from .ring cimport Operation, Ring


cdef extern from "sleep.h" nogil:
    const double LONGEST_SLEEP "0.02"  # a wake-up that died with its process costs no more
    void rm_sleep_on(uint32_t* word, double seconds)
    void rm_wake_all(uint32_t* word)

cdef enum:  # indexes of `Header.sleepers`
    ADDS, DRAWS, SAVES

cdef struct Turn:
    Operation resolve
    void* request
    bint is_held  # by an earlier draw of this pause, whose block counts as one call
    bint has_drawn


cdef inline bint is_limited(const Ring* ring) noexcept nogil:
    return ring.limit.samples_per_add != 0


cdef inline bint _has_turn(const Ring* ring, int side) noexcept nogil:
    cdef int64_t spare = ring.header.head - ring.header.counted_from - ring.limit.min_size
    cdef double balance = spare * ring.limit.samples_per_add - ring.header.drawn
    if side == ADDS:
        return spare < 0 or balance <= ring.limit.slack
    return spare >= 0 and balance >= -ring.limit.slack


cdef inline bint must_wait(Ring* ring, int side) noexcept nogil:
    """If so, the caller is noted as a sleeper."""
    if not is_limited(ring) or _has_turn(ring, side):
        return False
    ring.header.sleepers[side] = 1
    return True


cdef inline void wake(Ring* ring, int side) noexcept nogil:
    if is_limited(ring) and ring.header.sleepers[side] and _has_turn(ring, side):
        rm_wake_all(ring.header.sleepers + side)


cdef inline int64_t resolve_in_turn(Ring* ring, void* pointer) noexcept nogil:
    cdef Turn* turn = <Turn*>pointer
    cdef double slack = ring.limit.slack
    cdef int64_t drawn = ring.header.drawn
    ring.limit.slack = INFINITY if turn.is_held else slack
    cdef int64_t result = turn.resolve(ring, turn.request)
    ring.limit.slack = slack
    turn.has_drawn |= ring.header.drawn != drawn
    return result


cdef inline int64_t draw_must_wait(Ring* ring, void* unused) noexcept nogil:
    return must_wait(ring, DRAWS)


cdef inline int64_t uncount_draws(Ring* ring, void* count) noexcept nogil:
    ring.header.drawn -= min((<int64_t*>count)[0], ring.header.drawn)  # it may have been cleared
    wake(ring, DRAWS)
    return 0
