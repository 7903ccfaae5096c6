from .storage cimport BufferBase, Storage


cdef class BufferAdding(BufferBase):
    cdef Storage _writable(self)
