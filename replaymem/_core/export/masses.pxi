# What a buffer must tell others, and hear from them, for several to be sampled as one.

from libc.stdint cimport int64_t, uint32_t

from ..read.choose.stretch cimport Stretch, cover_newest
from ..store.engine cimport Engine
from ..store.ring cimport NO_MEMORY, Priority, Ring, row_count
from ..store.ring cimport raise_ceiling as raise_header_ceiling
from ..store.starts cimport Starts, find_starts
from ..store.tree cimport has_leaves, total_mass


cdef struct Weighing:
    Starts* kept
    uint32_t after, newest
    bint across
    double mass


cdef int64_t _weigh(Ring* ring, void* request) noexcept nogil:
    cdef Weighing* weighing = <Weighing*>request
    cdef uint32_t rows = min(weighing.newest, row_count(ring))
    cdef Starts* starts = NULL
    cdef Stretch stretch
    if weighing.after:
        starts = find_starts(ring, weighing.kept, weighing.after, weighing.across)
        if starts == NULL:
            return NO_MEMORY
    if starts == NULL and not has_leaves(&ring.tree):
        weighing.mass = rows
    elif starts == NULL and rows == row_count(ring):
        weighing.mass = total_mass(&ring.tree)
    else:
        weighing.mass = cover_newest(&stretch, ring, starts, rows)
    return 0


cdef int64_t _raise(Ring* ring, void* priority) noexcept nogil:
    raise_header_ceiling(ring.header, (<Priority*>priority)[0])
    return 0


def drawable_mass(Engine engine not None, uint32_t after, bint across, uint32_t newest):
    """The mass of the rows that `sample_ids` would draw among, or else their number."""
    cdef Weighing weighing = Weighing(&engine.starts[0], after, newest, across, 0)
    if engine.inspect(_weigh, &weighing, False) == NO_MEMORY:
        raise MemoryError("not enough memory to list the windows")
    return weighing.mass


def raise_ceiling(Engine engine not None, double value, double mass):
    """Give new rows this priority, which another buffer has seen, if it is the larger."""
    cdef Priority priority = Priority(value, mass)
    engine.write(_raise, &priority, False)
