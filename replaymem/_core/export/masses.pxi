# What a buffer must tell others, and hear from them, for several to be sampled as one.

from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, malloc

from ..read.choose.whole_windows cimport list_anchors
from ..store.engine cimport Engine
from ..store.ring cimport NO_MEMORY, Ring, row_count
from ..store.tree cimport has_leaves, total_mass


cdef struct Weighing:
    size_t length
    double mass

cdef struct Ceiling:
    double priority, mass


cdef int64_t _weigh(Ring* ring, void* request) noexcept nogil:
    cdef Weighing* weighing = <Weighing*>request
    cdef const double* leaves = ring.tree.levels[0] if has_leaves(&ring.tree) else NULL
    if weighing.length <= 1:
        weighing.mass = row_count(ring) if leaves == NULL else total_mass(&ring.tree)
        return 0
    cdef uint32_t* listed = <uint32_t*>malloc((row_count(ring) + <size_t>1) * sizeof(uint32_t))
    if listed == NULL:
        return NO_MEMORY
    cdef uint32_t index
    for index in range(list_anchors(ring, leaves, weighing.length, listed)):
        weighing.mass += 1 if leaves == NULL else leaves[listed[index]]
    free(listed)
    return 0


cdef int64_t _raise(Ring* ring, void* request) noexcept nogil:
    cdef const Ceiling* ceiling = <Ceiling*>request
    if ceiling.priority > ring.header.max_priority:
        ring.header.max_priority, ring.header.max_mass = ceiling.priority, ceiling.mass
    return 0


def drawable_mass(Engine engine not None, size_t length):
    """The mass of the rows that start `length` steps, or without priorities their number."""
    cdef Weighing weighing = Weighing(length, 0)
    if engine.inspect(_weigh, &weighing, length > 1) == NO_MEMORY:
        raise MemoryError("not enough memory to list the sequences")
    return weighing.mass


def raise_ceiling(Engine engine not None, double priority, double mass):
    """Give new rows this priority, which another buffer has seen, if it is the larger."""
    cdef Ceiling ceiling = Ceiling(priority, mass)
    engine.write(_raise, &ceiling, False)
