cimport cython
from libc.stdint cimport int64_t

from .draw cimport Stream
from .gather cimport Gather
from .region cimport Region
from .ring cimport Ring

# Runs under the lock. Returns a count or an id, or else a negative refusal.
ctypedef int64_t (*Operation)(Ring* ring, void* request) noexcept nogil

cdef enum:  # refusals that any write may meet; an operation's own lie below these
    PAUSED = -1
    NO_MEMORY = -2
    REFUSED = -3


@cython.final
cdef class Engine:
    cdef Ring ring
    cdef Stream stream
    cdef Region region
    cdef readonly tuple keys, columns
    cdef readonly object alpha, file
    cdef readonly bint compressed
    cdef public object original  # None unless this is a private copy of a ring that others use
    cdef public bint repairs  # only tests turn this off
    cdef size_t step_bytes
    cdef object _seed, _gate
    cdef size_t _forks
    cdef int _cold_reads
    cdef object __weakref__

    cdef int64_t inspect(self, Operation operation, void* request, bint slow) except? PAUSED
    cdef int64_t write(self, Operation operation, void* request, bint slow) except? PAUSED
    cdef int64_t read(self, Operation select, void* request, Gather gather,
                      bint slow) except? PAUSED
    cdef int64_t _locked(self, Operation operation, void* request, bint writes,
                         bint slow) except? PAUSED
    cdef bint _took(self, int outcome) noexcept nogil
    cdef bint _wait(self) noexcept nogil
    cdef void _gather_from_disk(self, Gather gather) noexcept nogil
