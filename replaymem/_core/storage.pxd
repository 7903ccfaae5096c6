cimport cython

from .engine cimport Engine
from .schema cimport Schema


@cython.final
cdef class Storage:
    cdef readonly Engine engine
    cdef readonly dict layout
    cdef Schema obs, action, extras


cdef class BufferBase:
    cdef Storage _held
    cdef bint _closed

    cdef Storage _open(self)
