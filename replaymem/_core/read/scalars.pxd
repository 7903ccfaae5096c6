# Copies what a step has beside its fields. That is done under the lock, with no Gather.

from libc.stdint cimport uint8_t, uint32_t

from ..store.episodes cimport step_of
from ..store.prefetch cimport prefetch
from ..store.ring cimport Ring, Row, is_terminated, is_truncated, row_at


cdef struct Scalars:
    float* reward  # any of these may be NULL
    uint8_t* terminated
    uint8_t* truncated
    uint8_t* first


cdef inline void copy_scalars(const Ring* shared, const uint32_t* positions, Scalars out,
                              size_t count) noexcept nogil:
    cdef Ring ring = shared[0]  # no write can alias the local copy
    cdef const Row* row
    cdef size_t entry
    for entry in range(count):
        if out.first != NULL:
            prefetch(ring.index.places + positions[entry])
        row = row_at(&ring, positions[entry])
        if out.reward != NULL:
            out.reward[entry] = row.reward
        if out.terminated != NULL:
            out.terminated[entry] = is_terminated(&ring, row)
        if out.truncated != NULL:
            out.truncated[entry] = is_truncated(row)
    for entry in range(count if out.first != NULL else 0):
        out.first[entry] = (ring.index.places[positions[entry]].step == 0
                            and step_of(&ring.index, positions[entry]) == 0)
