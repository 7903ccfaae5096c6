cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t


cdef extern from "region.h" nogil:
    ctypedef struct Backing "rm_backing":
        char* base
        int file
        bint on_disk
        int64_t offset
        int error

    void request_pages "rm_request_pages"(const char* start, size_t size)
    long disk_reads "rm_disk_reads"()


@cython.final
cdef class Region:
    cdef Backing backing
    cdef object _file
    cdef list _offsets
    cdef char* _mapping
    cdef size_t _mapped

    cdef int _map(self, size) except -1
    cdef char* section(self, Py_ssize_t index) except NULL
    cdef object shortage(self, str outcome)
    cdef cnp.ndarray view(self, char* start, tuple shape, size_t stride, cnp.dtype dtype,
                          bint writable)


cdef bint commit(Backing* backing, char* start, size_t held, size_t size) noexcept nogil
