"""What a buffer must tell others, and hear from them, for several to be sampled as one."""

from libc.stdint cimport int64_t

from .engine cimport NO_MEMORY, Engine
from .ring cimport Ring
from .select cimport window_mass


cdef struct Weighing:
    size_t length
    double mass

cdef struct Ceiling:
    double priority, mass


cdef int64_t _weigh(Ring* ring, void* request) noexcept nogil:
    cdef Weighing* weighing = <Weighing*>request
    return window_mass(ring, weighing.length, &weighing.mass)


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
