"""One flat mapping, laid out in sections, that stays alive while any view of it does."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject

cnp.import_array()


cdef extern from "region.h" nogil:
    char* rm_region_reserve(size_t size)
    bint rm_region_commit(char* start, size_t size)
    void rm_region_release(char* base, size_t size)
    void rm_advise_huge_pages(char* start, size_t size)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)

cdef enum:
    PAGE = 1 << 16  # a multiple of every platform's page size
    HUGE_PAGE = 1 << 21


cdef bint commit(char* start, size_t size) noexcept nogil:
    """Make the first `size` bytes of a section usable. False if memory is short."""
    cdef size_t unit = HUGE_PAGE if size >= 2 * HUGE_PAGE else PAGE
    return size == 0 or rm_region_commit(start, (size + unit - 1) // unit * unit)


@cython.final
@cython.auto_pickle(False)
cdef class Region:
    """Zero-filled address space for sections of the given sizes, none of it committed."""

    def __cinit__(self, list sizes not None):
        self._offsets = []
        size = 0
        for section in sizes:
            unit = HUGE_PAGE if section >= 2 * HUGE_PAGE else PAGE
            offset = (size + unit - 1) // unit * unit
            self._offsets.append(offset)
            size = offset + (section + unit - 1) // unit * unit
        if size < 1 << 62:
            self._mapped = size + HUGE_PAGE
            self._mapping = rm_region_reserve(self._mapped)
        if self._mapping == NULL:
            raise MemoryError(f"cannot reserve {size:,} bytes of address space for the buffer")
        self._base = self._mapping + (HUGE_PAGE - <size_t>self._mapping % HUGE_PAGE)
        for index, section in enumerate(sizes):
            if section >= 2 * HUGE_PAGE:
                rm_advise_huge_pages(self.section(index), section)

    def __dealloc__(self):
        if self._mapping != NULL:
            rm_region_release(self._mapping, self._mapped)

    cdef char* section(self, Py_ssize_t index) except NULL:
        return self._base + <size_t>self._offsets[index]

    cdef cnp.ndarray view(self, char* start, tuple shape, size_t stride, cnp.dtype dtype,
                          bint writable):
        """An array of contiguous items that lie `stride` bytes apart.

        The region exports no buffer, so NumPy cannot make a read-only view writable.
        """
        cdef cnp.npy_intp[32] dims, strides
        cdef cnp.npy_intp step = dtype.itemsize
        cdef int axis, ndim = len(shape)
        for axis in reversed(range(ndim)):
            dims[axis] = shape[axis]
            strides[axis] = step
            step *= dims[axis]
        strides[0] = stride
        Py_INCREF(dtype)
        cdef cnp.ndarray array = PyArray_NewFromDescr(
            <PyTypeObject*>cnp.ndarray, dtype, ndim, dims, strides, start,
            cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL)
        cnp.set_array_base(array, self)
        return array
