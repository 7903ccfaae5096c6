# Allocates the arrays that batches are gathered into.

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject

from .shapes cimport MAX_AXES, Shape


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)
    object PyDataMem_SetHandler(object handler)

cdef extern from "recycle.h":
    char rm_recycler

cdef enum:
    RECYCLED_BYTES = 1 << 16  # malloc reuses smaller blocks by itself

cdef object recycler = PyCapsule_New(&rm_recycler, "mem_handler", NULL)


cdef cnp.ndarray new_array(const Shape* leading, const Shape* item, cnp.dtype dtype):
    """An uninitialised array of shape `(*leading, *item)` that owns its memory."""
    cdef cnp.npy_intp[2 * MAX_AXES] dims
    cdef int axis, ndim = leading.ndim + item.ndim
    cdef double nbytes = dtype.itemsize
    for axis in range(ndim):
        dims[axis] = leading.dims[axis] if axis < leading.ndim else item.dims[axis - leading.ndim]
        nbytes *= dims[axis]
    if nbytes < RECYCLED_BYTES:
        return _allocate(dtype, ndim, dims)
    previous = PyDataMem_SetHandler(recycler)
    try:
        return _allocate(dtype, ndim, dims)
    finally:
        PyDataMem_SetHandler(previous)


cdef inline cnp.ndarray _allocate(cnp.dtype dtype, int ndim, cnp.npy_intp* dims):
    Py_INCREF(dtype)
    return <cnp.ndarray>PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, ndim, dims, NULL, NULL, 0, NULL)


cdef int read_shape(Shape* shape, object dims) except -1:
    cdef tuple lengths = tuple(dims)
    if len(lengths) > MAX_AXES:
        raise ValueError(f"a shape can have {MAX_AXES} axes at most, got {len(lengths)}")
    shape.ndim = len(lengths)
    for axis in range(shape.ndim):
        shape.dims[axis] = lengths[axis]
    return 0
