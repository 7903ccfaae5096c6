cimport numpy as cnp

cdef enum:
    MAX_AXES = 32  # NumPy 1's limit

cdef struct Shape:
    int ndim
    cnp.npy_intp[MAX_AXES] dims


cdef inline char* data(cnp.ndarray array) noexcept:
    return <char*>cnp.PyArray_DATA(array)


cdef inline size_t item_count(cnp.ndarray array) noexcept:
    """`PyArray_SIZE`, without its call into NumPy."""
    cdef size_t size = 1
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        size *= cnp.PyArray_DIM(array, axis)
    return size


cdef inline void set_length(Shape* shape, Py_ssize_t length) noexcept nogil:
    shape.ndim = 1
    shape.dims[0] = length


cdef inline bint is_plain(object value) noexcept:
    """Whether `value` is an ndarray whose memory is its values, in order."""
    return cnp.PyArray_CheckExact(value) and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)


cdef inline bint has_shape(cnp.ndarray array, const Shape* leading, const Shape* item) noexcept:
    cdef const cnp.npy_intp* dims = cnp.PyArray_DIMS(array)
    cdef int axis
    if cnp.PyArray_NDIM(array) != leading.ndim + item.ndim:
        return False
    for axis in range(leading.ndim):
        if dims[axis] != leading.dims[axis]:
            return False
    for axis in range(item.ndim):
        if dims[leading.ndim + axis] != item.dims[axis]:
            return False
    return True
