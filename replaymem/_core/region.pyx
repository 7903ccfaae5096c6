"""One flat mapping, laid out in sections, that stays alive while any view of it does."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject

import os

cnp.import_array()


cdef extern from "region.h" nogil:
    int rm_create_memory_file(const char* name)
    char* rm_region_reserve(size_t size)
    int rm_region_map(const Backing* backing, size_t size)
    bint rm_region_commit(Backing* backing, char* start, size_t size)
    void rm_region_release(char* base, size_t size)
    void rm_advise_huge_pages(char* start, size_t size)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)

cdef enum:
    PAGE = 1 << 16  # a multiple of every platform's page size
    HUGE_PAGE = 1 << 21


def create_memory_file(bytes name not None):
    """The descriptor of a new file that lies in memory, and in no file system."""
    cdef int descriptor = rm_create_memory_file(name)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


cdef inline size_t _rounded(size_t size) noexcept nogil:
    cdef size_t unit = HUGE_PAGE if size >= 2 * HUGE_PAGE else PAGE
    return (size + unit - 1) // unit * unit


cdef bint commit(Backing* backing, char* start, size_t held, size_t size) noexcept nogil:
    """Make the first `size` bytes of a section usable, where `held` already are."""
    held, size = _rounded(held), _rounded(size)
    if size >= 2 * HUGE_PAGE:
        held -= held % HUGE_PAGE
    return size <= held or rm_region_commit(backing, start + held, size - held)


@cython.final
@cython.auto_pickle(False)
cdef class Region:
    """Address space for sections of the given sizes, none of it committed.

    It is private and zero-filled, or else it maps `file`, a `MappedFile`.
    """

    def __cinit__(self, list sizes not None, file=None):
        self._offsets, self._file, self.backing.file = [], file, -1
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
        self.backing.base = self._mapping + (HUGE_PAGE - <size_t>self._mapping % HUGE_PAGE)
        if file is not None:
            self._map(size)
        for index, section in enumerate(sizes):
            if section >= 2 * HUGE_PAGE and not self.backing.on_disk:
                rm_advise_huge_pages(self.section(index), section)

    cdef int _map(self, size) except -1:
        self._file.fit(size)
        self.backing.file, self.backing.offset = self._file.descriptor, self._file.offset
        self.backing.on_disk = self._file.path is not None
        error = rm_region_map(&self.backing, size)
        if error:
            raise OSError(error, os.strerror(error), self._file.path)
        return 0

    cdef object shortage(self, str outcome):
        """The exception for a commit that failed."""
        error = self.backing.error
        if self.backing.on_disk:
            return OSError(error, f"{os.strerror(error)}; {outcome}", os.fspath(self._file.path))
        return MemoryError(f"the system refused more memory; {outcome}")

    def __dealloc__(self):
        if self._mapping != NULL:
            rm_region_release(self._mapping, self._mapped)

    cdef char* section(self, Py_ssize_t index) except NULL:
        return self.backing.base + <size_t>self._offsets[index]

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
