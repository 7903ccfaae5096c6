# Lists the steps on both sides of each anchor, and repeats the last that it can reach.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.late_index cimport catch_up_index
from ...store.prefetch cimport prefetch
from ...store.reach cimport Reach, position_at, reach_of
from ...store.ring cimport Ring, advance, link_of, row_at
from ...store.tracks cimport NODE_ENTRIES

cdef enum:
    MANY_WINDOWS = 8  # for so many, following their links is faster than searching the index

cdef struct Windows:
    size_t count
    int64_t before, length  # the offsets are range(-before, length)
    bint across
    uint32_t* anchors
    uint32_t* positions  # written, like `valid`: `before + length` for each anchor
    uint8_t* valid


cdef inline void _follow_links(const Ring* shared, const Windows* request) noexcept nogil:
    """All advance a step at a time, so that their cache misses overlap."""
    cdef Ring ring = shared[0]  # no write can alias the local copies
    cdef Windows windows = request[0]
    cdef size_t index, entry
    cdef int64_t step
    cdef uint32_t link
    for index in range(windows.count):
        entry = index * windows.length
        windows.positions[entry], windows.valid[entry] = windows.anchors[index], True
    for step in range(1, windows.length):
        for index in range(windows.count):
            entry = index * windows.length + step
            link = link_of(row_at(&ring, windows.positions[entry - 1]))
            windows.positions[entry] = advance(&ring, windows.positions[entry - 1], link)
            windows.valid[entry] = link != 0
            prefetch(row_at(&ring, windows.positions[entry]))


cdef inline void _search_index(const Ring* ring, const Windows* request) noexcept nogil:
    cdef Windows windows = request[0]
    cdef size_t index, entry = 0
    cdef const uint32_t* noted
    cdef int64_t step, first, last
    cdef Reach reach
    catch_up_index(ring)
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


cdef inline void expand_windows(const Ring* ring, const Windows* windows) noexcept nogil:
    if windows.before or windows.across or windows.count < MANY_WINDOWS:
        _search_index(ring, windows)
    else:
        _follow_links(ring, windows)
