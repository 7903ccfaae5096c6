# Draws rows with replacement, in proportion to their masses in the sum tree.

from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from ...store.descend cimport find_leaves
from ...store.repair cimport mend_masses
from ...store.ring cimport Ring, position_of, prefetch_row, row_count, rows_between, touch_rows
from ...store.stream cimport Stream, next_fraction
from ...store.tree cimport total_mass
from .selector cimport EMPTY, NO_MASS, Selector


cdef inline bint _draw(const Ring* ring, Stream* shared, uint32_t* out, double* targets,
                       size_t count) noexcept nogil:
    """False, with the stream as it was, unless the tree has mass and only on live rows."""
    cdef uint32_t size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef Stream stream = shared[0]  # stays in registers
    cdef double total = total_mass(&ring.tree)
    cdef size_t index
    if not 0 < total < INFINITY:
        return False
    for index in range(count):
        targets[index] = next_fraction(&stream) * total
    find_leaves(&ring.tree, targets, out, count)
    for index in range(count):
        if out[index] >= ring.capacity or rows_between(ring, tail, out[index]) >= size:
            return False
        prefetch_row(ring, out[index])
    touch_rows(ring, out, count)
    shared[0] = stream
    return True


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef int mended
    if row_count(ring) == 0:
        return EMPTY
    for mended in range(2):
        if _draw(ring, self.stream, out, scratch, count):
            return 0
        if mended or total_mass(&ring.tree) == 0:
            break
        mend_masses(ring, True)  # opening a damaged file reads only the sums above its rows
    return NO_MASS


cdef inline Selector prioritized(const Ring* ring, Stream* stream) noexcept nogil:
    return Selector(_choose, stream, ring.tree.levels[0])
