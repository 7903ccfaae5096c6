from libc.stdint cimport uint64_t

from .region cimport Backing
from .ring cimport Ring, Steps
from .slots cimport Slots


cdef bint commit_slots(Backing* backing, Slots* slots, uint64_t count) noexcept nogil
cdef bint make_room(Ring* ring, uint64_t states) noexcept nogil
cdef bint make_room_for_episode(Ring* ring, const Steps* steps) noexcept nogil
