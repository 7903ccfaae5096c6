# Moves each anchor by a signed number of steps, at a cost that does not depend on that number.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.late_index cimport catch_up_index
from ...store.prefetch cimport prefetch
from ...store.reach cimport Reach, position_at, reach_of
from ...store.ring cimport Ring

cdef enum:
    TOGETHER = 64  # walks whose last cache misses overlap

cdef struct Offsets:
    size_t count
    uint32_t* positions  # the anchors, which the rows that are reached replace
    const int64_t* steps
    bint across  # whether to follow the environment past the ends of an episode
    uint8_t* valid  # written: false where it had to stop short


cdef inline void _expand_some(const Ring* ring, const Offsets* offsets, size_t start,
                              size_t stop) noexcept nogil:
    cdef (const uint32_t*)[TOGETHER] noted
    cdef Reach reach
    cdef int64_t steps
    cdef size_t entry
    for entry in range(start, stop):
        reach = reach_of(ring, offsets.positions[entry], offsets.across)
        steps = min(max(offsets.steps[entry], -reach.before), reach.after)
        offsets.valid[entry] = steps == offsets.steps[entry]
        noted[entry - start] = position_at(ring, &reach, steps)
        prefetch(noted[entry - start])
    for entry in range(start, stop):
        offsets.positions[entry] = noted[entry - start][0]


cdef inline void expand_offsets(const Ring* ring, const Offsets* offsets) noexcept nogil:
    cdef size_t entry, start = 0
    catch_up_index(ring)
    for entry in range(offsets.count):
        prefetch(ring.index.places + offsets.positions[entry])
    while start < offsets.count:
        _expand_some(ring, offsets, start, min(start + TOGETHER, offsets.count))
        start += TOGETHER
