cimport cython
cimport numpy as cnp

from .format cimport Format, Kernel, NewTexts
from .shapes cimport Shape, data, is_plain

cdef enum:
    MAX_VALUE_AXES = 24  # leaves room for batch axes
    ONE_VALUE = -1
    DETACH_BYTES = 1 << 18  # a copy this large is worth releasing the GIL for

cdef enum:  # what Column.convert returns
    CONVERTED = 0
    OVERFLOWED = 1
    NO_KERNEL = 2

cdef object FRESH  # stands for "no array given" in `output`


@cython.final
cdef class Column:
    cdef readonly str name  # as errors call it
    cdef readonly tuple shape
    cdef readonly cnp.dtype dtype, store  # as it is returned, and as it is kept
    cdef readonly bint is_text  # then it returns objects, and keeps the slot of each
    cdef readonly object codec  # None, or what encodes and decodes its frames as JPEG
    cdef Shape dims  # `shape`, for C
    cdef Format format
    cdef cnp.ndarray _terms  # what `format.terms` points to
    cdef size_t items, size  # of one whole value, as stored
    cdef Kernel to_double, from_double  # from `store`, and to a float `dtype`; NULL to copy

    cdef int convert(self, char* out, cnp.ndarray source) noexcept
    cdef cnp.ndarray accept(self, object value, const Shape* leading)
    cdef cnp.ndarray output(self, const Shape* leading, object given)
    cdef cnp.ndarray _to_stored(self, object value, const Shape* leading)
    cdef cnp.ndarray _split_frames(self, cnp.ndarray stacks)


@cython.final
cdef class Texts:
    cdef NewTexts new
    cdef size_t nbytes
    cdef dict _numbers  # of the distinct texts
    cdef list _encoded

    @staticmethod
    cdef Texts accept(str name, object value, const Shape* leading)
    cdef Py_ssize_t _number(self, str name, object text) except -1


@cython.final
cdef class Schema:
    cdef str _name
    cdef Column _leaf  # None unless it is a single array
    cdef tuple _keys, _children  # a tuple has no keys
    cdef object _named  # the class of a named tuple, or None
    cdef Py_ssize_t _leaf_count

    cdef int accept(self, object value, const Shape* leading, list leaves) except -1
    cdef object output(self, const Shape* leading, object given, list leaves)
    cdef int accept_some(self, object value, const Shape* leading, list leaves) except -1
    cdef object output_some(self, const Shape* leading, object picks, object given, list leaves)
    cdef object _parts(self, object value)
    cdef object _tuple(self, list parts)


cdef cnp.ndarray new_array(const Shape* leading, const Shape* item, cnp.dtype dtype)
cdef int read_shape(Shape* shape, object dims) except -1
cdef bint vector_kernels_chosen() noexcept nogil


cdef inline const char* stored_bytes(Schema schema, object value, Py_ssize_t rows) noexcept:
    """The memory of a single array that is in its stored form already, or else NULL.

    It must hold so many rows, or with ONE_VALUE have no leading axis.
    """
    cdef int axis, leading = rows != ONE_VALUE
    if not (schema._leaf is not None and schema._leaf.format.unit == 0 and is_plain(value)
            and cnp.PyArray_TYPE(<cnp.ndarray>value) == schema._leaf.store.type_num
            and cnp.PyArray_NDIM(<cnp.ndarray>value) == leading + schema._leaf.dims.ndim
            and not (leading and cnp.PyArray_DIM(<cnp.ndarray>value, 0) != rows)):
        return NULL
    for axis in range(schema._leaf.dims.ndim):
        if cnp.PyArray_DIM(<cnp.ndarray>value, leading + axis) != schema._leaf.dims.dims[axis]:
            return NULL
    return data(<cnp.ndarray>value)
