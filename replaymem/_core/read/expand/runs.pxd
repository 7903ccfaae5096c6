# Follows each anchor for a fixed number of steps, and pads those past the end of its episode.

from libc.stdint cimport uint8_t, uint32_t

from ...store.prefetch cimport prefetch
from ...store.ring cimport Ring, Row, advance, is_terminated, is_truncated, row_at, run_link
from ..gather cimport PADDING
from .outcomes cimport Outcomes


cdef struct Runs:
    size_t count, length
    uint32_t* anchors
    uint32_t* positions  # written, like the rest: `length` for each anchor, or PADDING
    Outcomes out
    uint8_t* mask


cdef inline void expand_runs(const Ring* shared, const Runs* request) noexcept nogil:
    """All advance a step at a time, so that their cache misses overlap."""
    cdef Ring ring = shared[0]  # no write can alias the local copies
    cdef Runs runs = request[0]
    cdef size_t index, step, entry
    cdef const Row* row
    cdef uint32_t link
    for index in range(runs.count):
        runs.positions[index * runs.length] = runs.anchors[index]
    for step in range(1, runs.length):
        for index in range(runs.count):
            entry, link = index * runs.length + step, 0
            if runs.positions[entry - 1] != PADDING:
                link = run_link(&ring, row_at(&ring, runs.positions[entry - 1]))
            if link:
                runs.positions[entry] = advance(&ring, runs.positions[entry - 1], link)
                prefetch(row_at(&ring, runs.positions[entry]))
            else:
                runs.positions[entry] = PADDING
    for entry in range(runs.count * runs.length):
        if runs.positions[entry] == PADDING:
            runs.out.reward[entry] = 0
            runs.mask[entry] = runs.out.terminated[entry] = runs.out.truncated[entry] = False
        else:
            row = row_at(&ring, runs.positions[entry])
            runs.mask[entry], runs.out.reward[entry] = True, row.reward
            runs.out.terminated[entry] = is_terminated(&ring, row)
            runs.out.truncated[entry] = is_truncated(row)
