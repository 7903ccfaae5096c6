# Draws as another selector does, but only among the newest rows.

from libc.stdint cimport uint32_t

from ...store.ring cimport Ring, advance, position_of, prefetch_row, row_count
from ...store.stream cimport next_below
from .selector cimport NO_MASS, Selector
from .stretch cimport Stretch, cover_newest, draw_from


cdef struct Newest:
    Selector selector
    Selector* among  # uniform or prioritized
    uint32_t rows  # at least 1


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef Newest* newest = <Newest*>self
    if newest.rows >= row_count(ring):
        return newest.among.choose(newest.among, ring, out, scratch, count)
    cdef Stretch stretch
    cdef uint32_t oldest = position_of(ring, ring.header.head - newest.rows)
    cdef size_t index
    if self.masses == NULL:
        for index in range(count):
            out[index] = advance(ring, oldest, next_below(self.stream, newest.rows))
            prefetch_row(ring, out[index])
    elif cover_newest(&stretch, ring, NULL, newest.rows) > 0:
        draw_from(&stretch, ring, self.stream, out, scratch, count)
    else:
        return NO_MASS
    return 0


cdef inline Newest newest_of(Selector* among, uint32_t rows) noexcept nogil:
    return Newest(Selector(_choose, among.stream, among.masses), among, rows)
