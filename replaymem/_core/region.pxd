cimport cython
cimport numpy as cnp


@cython.final
cdef class Region:
    cdef char* _base
    cdef list _offsets
    cdef char* _mapping
    cdef size_t _mapped

    cdef char* section(self, Py_ssize_t index) except NULL
    cdef cnp.ndarray view(self, char* start, tuple shape, size_t stride, cnp.dtype dtype,
                          bint writable)


cdef bint commit(char* start, size_t size) noexcept nogil
