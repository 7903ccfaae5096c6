# A cut is a 0 that a user wrote into a `ReplayMemory`'s terminal mask, in mid-episode. It ends a
# sequence as the episode's end does. Only a memory has any, or a buffer that was loaded from one,
# and the index knows nothing of them. Needs the ring's lock.

from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport calloc, free

from .episodes cimport episode_of
from .ring cimport Ring, advance, is_terminated, position_of, row_at, row_count, window_link
from .starts cimport Starts, sum_afresh
from .tree cimport FAN


cdef inline bint is_cut_within(const Ring* ring, uint32_t position, uint32_t steps) noexcept nogil:
    """For a row that has so many steps after it."""
    cdef uint32_t link
    for _ in range(steps if ring.header.has_cuts else 0):
        link = window_link(ring, row_at(ring, position))
        if link == 0:
            return True
        position = advance(ring, position, link)
    return False


cdef inline void mask_past_cuts(const Ring* ring, const uint32_t* positions, uint8_t* valid,
                                size_t count, size_t length) noexcept nogil:
    """In `count` windows of `length` rows, each of which starts with a valid one."""
    cdef size_t window, entry
    for window in range(count if ring.header.has_cuts else 0):
        for entry in range(window * length, (window + 1) * length - 1):
            valid[entry + 1] &= valid[entry] & (
                not is_terminated(ring, row_at(ring, positions[entry])))


cdef inline bint drop_cut_windows(const Ring* ring, Starts* starts) noexcept nogil:
    """For one use, leave out the starts that pass a cut, of which nobody is told. O(rows)."""
    cdef uint32_t* to_cut = <uint32_t*>calloc(ring.index.track_count, sizeof(uint32_t))
    if to_cut == NULL:
        return False
    cdef uint32_t age, position, tail = position_of(ring, ring.header.tail)
    cdef uint32_t* steps  # before the track's next terminated row, counting that; 0 if none
    for age in reversed(range(row_count(ring))):
        position = advance(ring, tail, age)
        steps = to_cut + episode_of(&ring.index, position).track
        steps[0] = 1 if is_terminated(ring, row_at(ring, position)) else steps[0] + (steps[0] != 0)
        if 0 < steps[0] <= starts.after:
            starts.bits[position // FAN] &= ~(1 << position % FAN)
    free(to_cut)
    sum_afresh(ring, starts)
    starts.head = -1
    return True
