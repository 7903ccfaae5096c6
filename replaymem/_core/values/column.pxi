# One named array of a transition: checks what comes in, and allocates what goes out.

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from libc.string cimport memcpy

from .format cimport Kernel
from .shapes cimport Shape, data, has_shape, is_plain, item_count

from math import prod

import numpy as np

from ..._util.coerce import to_stored

FRESH = object()


cdef extern from "interleave.h" nogil:
    void rm_deinterleave(char* frames, const char* stack, size_t depth, size_t unit, size_t runs)


cdef tuple _dims(const Shape* shape):
    return tuple([shape.dims[axis] for axis in range(shape.ndim)])


cdef inline bint _run(Kernel kernel, char* out, const char* source, size_t count,
                      size_t size) noexcept nogil:
    if kernel != NULL:
        return kernel(out, source, count)
    memcpy(out, source, size)
    return False


@cython.final
@cython.auto_pickle(False)
cdef class Column:
    """Values of one shape and dtype, stored as `depth` frames of the dtype `store`."""

    def __cinit__(self, str name not None, tuple shape not None, dtype, store=None,
                  size_t depth=1, bint stack_last=False):
        self.name, self.shape = name, shape
        self.dtype = np.dtype(dtype)
        self.store = self.dtype if store is None else np.dtype(store)
        if len(shape) > MAX_VALUE_AXES:
            raise ValueError(f"{name} has {len(shape)} axes, and the limit is {MAX_VALUE_AXES}")
        if prod([max(length, 1) for length in shape]) * <object>self.dtype.itemsize >= 1 << 40:
            raise ValueError(f"{name} of shape {shape} is too large: the limit is 1 TiB a value")
        read_shape(&self.dims, shape)
        self.items = prod(shape)
        self.size = self.items * self.store.itemsize
        self.format.depth = depth
        self.format.items = self.items // depth
        self.format.size = self.size // depth
        self.format.wide_size = self.format.items * self.dtype.itemsize
        if self.store != self.dtype:
            self.format.widen = widening(self.store, self.dtype)
        self.to_double = widening(self.store, FLOAT64)
        self.from_double = narrowing(cnp.NPY_FLOAT64, self.dtype.type_num)
        if stack_last and depth > 1:
            self.format.unit = self.dims.dims[self.dims.ndim - 1] // depth * self.store.itemsize
            if self.format.unit == self.format.size:
                self.format.unit = 0

    @property
    def depth(self):
        return self.format.depth

    @property
    def frame_bytes(self):
        return self.format.size

    cdef int convert(self, char* out, cnp.ndarray source) noexcept:
        """Write a plain array's values in the stored dtype, if a kernel can."""
        cdef Kernel kernel = NULL
        if cnp.PyArray_TYPE(source) != self.store.type_num:
            kernel = narrowing(cnp.PyArray_TYPE(source), self.store.type_num)
            if kernel == NULL:
                return NO_KERNEL
        cdef const char* values = data(source)
        cdef size_t count = item_count(source)
        cdef size_t size = count * cnp.PyArray_ITEMSIZE(source)
        cdef bint overflowed
        if size < DETACH_BYTES:
            overflowed = _run(kernel, out, values, count, size)
        else:
            with nogil:
                overflowed = _run(kernel, out, values, count, size)
        return OVERFLOWED if overflowed else CONVERTED

    cdef cnp.ndarray accept(self, object value, const Shape* leading):
        """`value`, of exactly the shape `(*leading, *shape)`, in the form that is stored."""
        cdef cnp.ndarray stored = self._to_stored(value, leading)
        return self._split_frames(stored) if self.format.unit and self.size else stored

    cdef cnp.ndarray _to_stored(self, object value, const Shape* leading):
        cdef cnp.ndarray stored
        if is_plain(value):
            array = value
        elif leading.ndim + self.dims.ndim == 0:
            array = _scalar_array(value, leading)
        else:
            array = None
        if array is not None and has_shape(<cnp.ndarray>array, leading, &self.dims):
            if cnp.PyArray_TYPE(<cnp.ndarray>array) == self.store.type_num:
                return <cnp.ndarray>array
            stored = new_array(leading, &self.dims, self.store)
            if self.convert(data(stored), <cnp.ndarray>array) == CONVERTED:
                return stored
        return to_stored(self.name, value, _dims(leading) + self.shape, self.store)

    cdef cnp.ndarray _split_frames(self, cnp.ndarray stacks):
        cdef Shape length, scalar
        length.ndim, length.dims[0], scalar.ndim = 1, cnp.PyArray_SIZE(stacks), 0
        cdef cnp.ndarray frames = new_array(&length, &scalar, self.store)
        cdef size_t stack, runs = self.format.size // self.format.unit
        for stack in range(length.dims[0] // self.items):
            rm_deinterleave(data(frames) + stack * self.size, data(stacks) + stack * self.size,
                            self.format.depth, self.format.unit, runs)
        return frames

    cdef cnp.ndarray output(self, const Shape* leading, object given):
        """A fresh array to gather into, or `given` once it is known to fit."""
        if given is FRESH:
            return new_array(leading, &self.dims, self.dtype)
        if (cnp.PyArray_Check(given) and cnp.PyArray_ISCARRAY(<cnp.ndarray>given)
                and cnp.PyArray_EquivTypes((<cnp.ndarray>given).descr, self.dtype)
                and has_shape(<cnp.ndarray>given, leading, &self.dims)):
            return <cnp.ndarray>given
        came = (f"{given.dtype} of shape {given.shape}" if cnp.PyArray_Check(given)
                else type(given).__name__)
        raise ValueError(
            f"out: {self.name} must be a writable, contiguous {self.dtype} array of shape "
            f"{_dims(leading) + self.shape}, got {came}")


cdef cnp.dtype FLOAT64 = np.dtype(np.float64), INT64 = np.dtype(np.int64)


cdef object _scalar_array(object value, const Shape* scalar):
    """A Python or NumPy number as an array with no axes, or None."""
    cdef cnp.ndarray array
    cdef int overflow
    if PyFloat_CheckExact(value):
        array = new_array(scalar, scalar, FLOAT64)
        (<double*>data(array))[0] = PyFloat_AS_DOUBLE(value)
        return array
    if PyLong_CheckExact(value):
        array = new_array(scalar, scalar, INT64)
        (<long long*>data(array))[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
        return None if overflow else array
    if isinstance(value, cnp.generic):
        return cnp.PyArray_FROM_O(value)
    return None
