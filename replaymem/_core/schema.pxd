cimport cython

from .arrays cimport Shape
from .column cimport Column


@cython.final
cdef class Schema:
    cdef str _name
    cdef Column _leaf
    cdef tuple _keys, _children

    cdef int accept(self, object value, const Shape* leading, list leaves) except -1
    cdef object output(self, const Shape* leading, object given, list leaves)
    cdef object _parts(self, object value)
