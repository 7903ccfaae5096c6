cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from .region cimport Backing, Section
from .ring cimport Ring


@cython.final
cdef class Region:
    cdef Backing backing
    cdef Section* sections
    cdef size_t _section_count
    cdef object _file, _path  # None for private memory; shared memory has only a file
    cdef char* _mapping  # where its addresses start, and how many there are
    cdef size_t _size

    cdef bint _find_addresses(self, size_t size) except -1
    cdef object shortage(self, str outcome)
    cdef cnp.ndarray view(self, char* start, tuple shape, size_t stride, cnp.dtype dtype,
                          bint writable)


cdef Region place_ring(Ring* ring, layout, file)
cdef int open_fixed_sections(Region region, bint commits) except -1
cdef int check_pools(Ring* ring, int64_t file_size) except -1
cdef int commit_pools(Ring* ring, Region region) except -1
cdef void free_ring(Ring* ring) noexcept
