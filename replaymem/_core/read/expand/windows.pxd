# Lists the steps on both sides of each anchor, and repeats the last that it can reach.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.prefetch cimport prefetch
from ...store.reach cimport Reach, position_at, reach_of
from ...store.ring cimport Ring, row_at
from ...store.tracks cimport NODE_ENTRIES


cdef struct Windows:
    size_t count
    int64_t before, length  # the offsets are range(-before, length)
    bint across
    uint32_t* anchors
    uint32_t* positions  # written, like `valid`: `before + length` for each anchor
    uint8_t* valid


cdef inline void expand_windows(const Ring* ring, const Windows* request) noexcept nogil:
    cdef Windows windows = request[0]
    cdef size_t index, entry = 0
    cdef const uint32_t* noted
    cdef int64_t step, first, last
    cdef Reach reach
    for index in range(windows.count):
        prefetch(ring.index.places + windows.anchors[index])
    for index in range(windows.count):
        reach = reach_of(ring, windows.anchors[index], windows.across)
        first, last = -min(windows.before, reach.before), min(windows.length - 1, reach.after)
        noted = position_at(ring, &reach, first)
        for step in range(-windows.before, windows.length):
            if first < step <= last:  # a track's leaf holds its positions side by side
                noted = (noted + 1 if (reach.ordinal + <uint32_t>step) % NODE_ENTRIES
                         else position_at(ring, &reach, step))
            windows.positions[entry], windows.valid[entry] = noted[0], first <= step <= last
            prefetch(row_at(ring, noted[0]))
            entry += 1
