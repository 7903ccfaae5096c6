# Takes the rows that have the given ids.

from libc.stdint cimport int64_t, uint32_t

from ...store.ring cimport REFUSED, Ring, advance, position_of, prefetch_row, touch_rows
from .selector cimport Selector


cdef struct ById:
    Selector selector
    const int64_t* ids
    int64_t refused  # the first that is not live


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef const int64_t* ids = (<ById*>self).ids
    cdef int64_t id, tail = ring.header.tail
    cdef uint32_t start = position_of(ring, tail)
    cdef size_t index
    for index in range(count):
        id = ids[index]
        if not tail <= id < ring.header.head:
            (<ById*>self).refused = id
            return REFUSED
        out[index] = advance(ring, start, id - tail)
        prefetch_row(ring, out[index])
    touch_rows(ring, out, count)
    return 0


cdef inline ById by_id(const int64_t* ids) noexcept nogil:
    return ById(Selector(_choose, NULL, NULL), ids, 0)
