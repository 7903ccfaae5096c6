# Takes the rows at the given positions of a ring that is never cleared, as `ReplayMemory` does.

from libc.stdint cimport int64_t, uint32_t

from ...store.ring cimport REFUSED, Ring, prefetch_row, row_count
from .selector cimport Selector


cdef struct ByPosition:
    Selector selector
    const int64_t* positions  # a negative one counts from the ring's end
    int64_t refused  # the first that holds no row


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef const int64_t* positions = (<ByPosition*>self).positions
    cdef int64_t position, size = row_count(ring)
    cdef size_t index
    for index in range(count):
        position = positions[index]
        if position < 0:
            position += ring.capacity
        if not 0 <= position < size:
            (<ByPosition*>self).refused = positions[index]
            return REFUSED
        out[index] = position
        prefetch_row(ring, position)
    return 0


cdef inline ByPosition by_position(const int64_t* positions) noexcept nogil:
    return ByPosition(Selector(_choose, NULL, NULL), positions, 0)
