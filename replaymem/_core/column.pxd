cimport cython
cimport numpy as cnp

from .arrays cimport Shape
from .gather cimport Format

cdef enum:
    MAX_VALUE_AXES = 24  # leaves room for batch axes
    DETACH_BYTES = 1 << 18  # a copy this large is worth releasing the GIL for


@cython.final
cdef class Column:
    cdef readonly str name
    cdef readonly tuple shape
    cdef readonly cnp.dtype dtype, store
    cdef Shape dims
    cdef Format format
    cdef size_t items, size  # of one whole value, as stored

    cdef int convert(self, char* out, cnp.ndarray source) noexcept
    cdef cnp.ndarray accept(self, object value, const Shape* leading)
    cdef cnp.ndarray output(self, const Shape* leading, object given)
    cdef cnp.ndarray _to_stored(self, object value, const Shape* leading)
    cdef cnp.ndarray _split_frames(self, cnp.ndarray stacks)


cdef object FRESH  # stands for "no array given" in Column.output

cdef enum:  # what Column.convert returns
    CONVERTED = 0
    OVERFLOWED = 1
    NO_KERNEL = 2
