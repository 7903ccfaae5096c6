cimport cython
from libc.stdint cimport int64_t

from ..values.columns cimport Schema
from .gates cimport Gates, Hold
from .placing cimport Region
from .ring cimport PAUSED, Header, Operation, Ring
from .starts cimport KEPT_STARTS, Starts
from .stream cimport Stream

# Fills a batch from the ring, and needs no lock. It may first ask the disk for all its pages.
ctypedef void (*Copier)(void* plan, bint requests_pages) noexcept nogil


@cython.final
cdef class Engine:
    cdef Ring ring
    cdef Stream stream  # this process's; drawing from it needs the ring's lock
    cdef Starts[KEPT_STARTS] starts  # likewise
    cdef Region region
    cdef Schema obs, action, extras
    cdef tuple obs_columns, row_columns  # the leaves of `obs`, and those of the other two
    cdef size_t step_bytes  # what adding a step copies, at most
    cdef readonly object layout, alpha, file
    cdef readonly object limit  # the rate limit's options as a dict, or None
    cdef bint closed  # whether calls that wait for their turn must give up
    cdef tuple summed  # the indexes of the `row_columns` that n-step windows sum
    cdef public dict description  # of the fields, as the buffer's files give them
    cdef public object original  # None unless this is a private copy of a ring that others use
    cdef public object check_stacks  # None, or what an add calls when there are rows to judge by
    cdef public bint repairs  # only tests turn this off
    cdef object _seed  # the SeedSequence that the streams of children branch from
    cdef size_t _forks  # how many children there have been
    cdef Gates _gates
    cdef int64_t _growths  # the header's, when this process last caught up with it
    cdef int _cold_reads  # how many more batches ask the disk ahead
    cdef readonly object tally  # see `count_writes_in`
    cdef int64_t* _writes
    cdef object __weakref__

    cpdef int64_t size(self) except -1
    cdef int64_t peek(self, Operation operation, void* request) except? PAUSED
    cdef int64_t inspect(self, Operation operation, void* request, bint slow) except? PAUSED
    cdef int64_t write(self, Operation operation, void* request, bint slow) except? PAUSED
    cdef int64_t write_unseen(self, Operation operation, void* request, bint slow) except? PAUSED
    cdef int64_t read(self, Operation resolve, void* request, Copier copy, void* plan,
                      bint slow) except? PAUSED
    cdef int64_t _read_in_turn(self, Operation resolve, void* request, Copier copy, void* plan,
                               bint slow) except? PAUSED
    cdef dict describe_counters(self, const Header* header)
    cdef dict describe_stream(self, Stream* stream)
    cdef int64_t _write_after_pause(self, Operation operation, void* request,
                                    bint slow) except? PAUSED
    cdef int64_t _write_later(self, Operation operation, void* request, bint slow,
                              int64_t result) except? PAUSED
    cdef double _wait_for_turn(self, int side, double deadline) except -1
    cdef str _standing(self, int side)
    cdef int _announce_pause(self, Hold pause) except -1
    cdef int64_t _read(self, Operation resolve, void* request, Copier copy, void* plan,
                       bint slow) except? PAUSED
    cdef int64_t _locked(self, Operation operation, void* request, bint writes,
                         bint slow) except? PAUSED
    cdef int _entered(self, int outcome) noexcept nogil
    cdef bint _catch_up(self) noexcept nogil
    cdef int _wait(self) noexcept nogil
    cdef int _before_retrying(self, int entry) except -1
    cdef void _copy_from_disk(self, Copier copy, void* plan) noexcept nogil
