# The first stage of a read chooses its anchors: the rows that its samples start from.
#
# A way of choosing is a function and a Selector that points to it. If it has options, they follow
# the Selector in a larger struct. It knows nothing of values, and runs under the ring's lock.

from libc.float cimport FLT_MIN
from libc.math cimport INFINITY, pow, powf
from libc.stdint cimport int64_t, uint32_t

from ...store.ring cimport REFUSED, Ring, position_of, rows_between
from ...store.stream cimport Stream

cdef enum:  # why there is nothing to choose
    EMPTY = REFUSED - 1
    NO_MASS = REFUSED - 2
    NO_WINDOW = REFUSED - 3

cdef struct Selector:
    # Writes the ring positions of `count` live rows and returns 0, or else returns a refusal and
    # leaves the stream as it was. `scratch` has room for as many numbers.
    int (*choose)(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                  size_t count) noexcept nogil
    Stream* stream  # NULL if it draws nothing
    const double* masses  # by position, if rows are drawn in proportion to them; or else NULL


cdef inline void weigh(const Selector* selector, const uint32_t* anchors, double beta, float* out,
                       size_t count, size_t batch_size) noexcept nogil:
    """(N P)^-beta over each batch's largest, in which N and the total mass cancel."""
    cdef const double* masses = selector.masses
    cdef size_t index, start = 0
    cdef double ratio, least
    if masses == NULL or beta == 0:
        for index in range(count):
            out[index] = 1
        return
    while start < count:
        least = INFINITY
        for index in range(start, start + batch_size):
            least = min(least, masses[anchors[index]])
        for index in range(start, start + batch_size):
            ratio = least / masses[anchors[index]]
            out[index] = powf(ratio, beta) if ratio > FLT_MIN else <float>pow(ratio, beta)
        start += batch_size


cdef inline int64_t name_rows(const Ring* ring, const uint32_t* positions, int64_t* ids,
                              size_t count) noexcept nogil:
    """Write the rows' ids, and return the oldest."""
    cdef int64_t id, tail = ring.header.tail, oldest = ring.header.head
    cdef uint32_t start = position_of(ring, tail)
    cdef size_t index
    for index in range(count):
        id = tail + rows_between(ring, start, positions[index])
        ids[index] = id
        oldest = min(oldest, id)
    return oldest
