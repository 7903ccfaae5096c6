# Discounts and sums columns over n-step windows that have been found, as the reward is.

from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memcpy

from ..store.ring cimport Ring, Row, advance, link_of, row_at
from ..values.format cimport Kernel


cdef struct Sum:
    size_t offset, items, wide_size  # in a record; and a value's items, and bytes in the batch
    Kernel to_double, from_double  # NULL to copy
    char* out
    double* scratch  # for two values
    bint overflowed  # written


cdef inline bint _convert(Kernel kernel, void* out, const void* source,
                          size_t items) noexcept nogil:
    """Whether a finite value became infinite."""
    if kernel != NULL:
        return kernel(<char*>out, <const char*>source, items)
    memcpy(out, source, items * sizeof(double))
    return False


cdef inline void sum_column(const Ring* ring, Sum* column, const uint32_t* firsts,
                            const int32_t* steps, double gamma, size_t count) noexcept nogil:
    cdef double* total = column.scratch
    cdef double* value = total + column.items
    cdef size_t index, item
    cdef uint32_t position
    cdef const Row* row
    cdef double scale
    column.overflowed = False
    for index in range(count):
        position, scale = firsts[index], gamma
        row = row_at(ring, position)
        _convert(column.to_double, total, <const char*>row + column.offset, column.items)
        for _ in range(steps[index] - 1):
            position = advance(ring, position, link_of(row))
            row = row_at(ring, position)
            _convert(column.to_double, value, <const char*>row + column.offset, column.items)
            for item in range(column.items):
                total[item] += scale * value[item]
            scale *= gamma
        column.overflowed |= _convert(column.from_double, column.out + index * column.wide_size,
                                      total, column.items)
