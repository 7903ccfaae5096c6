cimport cython

from .region cimport Region
from .ring cimport Header


@cython.final
cdef class SharedGate:
    cdef Region _region
    cdef Header* _header

    @staticmethod
    cdef SharedGate create(Region region, Header* header)
