from .ring cimport Ring


cdef bint rebuild(Ring* ring) noexcept nogil
