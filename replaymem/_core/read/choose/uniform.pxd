# Draws rows with replacement, each as likely as any other.

from libc.stdint cimport uint32_t

from ...store.ring cimport Ring, advance, position_of, prefetch_row, row_count, touch_rows
from ...store.stream cimport Stream, next_below
from .selector cimport EMPTY, Selector


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef uint32_t size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef Stream stream = self.stream[0]  # stays in registers
    cdef size_t index
    if size == 0:
        return EMPTY
    for index in range(count):
        out[index] = advance(ring, tail, next_below(&stream, size))
        prefetch_row(ring, out[index])
    touch_rows(ring, out, count)
    self.stream[0] = stream
    return 0


cdef inline Selector uniform(Stream* stream) noexcept nogil:
    return Selector(_choose, stream, NULL)
