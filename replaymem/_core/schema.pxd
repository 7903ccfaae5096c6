cimport cython
cimport numpy as cnp

from .arrays cimport Shape, data, has_shape, is_plain
from .column cimport Column


@cython.final
cdef class Schema:
    cdef str _name
    cdef Column _leaf
    cdef tuple _keys, _children

    cdef int accept(self, object value, const Shape* leading, list leaves) except -1
    cdef object output(self, const Shape* leading, object given, list leaves)
    cdef object _parts(self, object value)


cdef inline const char* stored_bytes(Schema schema, object value, const Shape* leading) noexcept:
    """The memory of a single array that is already in its stored form, or else NULL."""
    if (schema._leaf is not None and schema._leaf.format.unit == 0 and is_plain(value)
            and cnp.PyArray_TYPE(<cnp.ndarray>value) == schema._leaf.store.type_num
            and has_shape(<cnp.ndarray>value, leading, &schema._leaf.dims)):
        return data(<cnp.ndarray>value)
    return NULL
