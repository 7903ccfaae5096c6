from ..store.engine cimport Engine
from . cimport adding, memory, reading, updating


cdef class BufferCore:
    cdef Engine _held
    cdef bint _closed

    cdef inline Engine _open(self)


cdef class MemoryCore:
    cdef Engine _held
    cdef object _stats
    cdef public object _buffer

    cdef inline Engine _open(self)
