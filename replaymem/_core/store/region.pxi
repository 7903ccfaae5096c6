# Owns a region's address space, which stays mapped while any view of it is alive.

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject

from .region cimport HUGE_PAGE, PAGE, Section, rm_region_map, whole_pages

from ..._os import address_space, limits


cdef extern from "region.h" nogil:
    int rm_create_memory_file(const char* name)
    char* rm_region_reserve(size_t size)
    void rm_region_release(char* base, size_t size)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)


def create_memory_file(bytes name not None):
    """The descriptor of a new file that lies in memory, and in no file system."""
    cdef int descriptor = rm_create_memory_file(name)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


@cython.final
@cython.auto_pickle(False)
cdef class Region:
    """Address space for sections, given as `(size, offset, number)`, none of it committed.

    It is private and zero-filled, or else it maps `file`, a `MappedFile`.
    """

    def __cinit__(self, list sections not None, file=None):
        self._path = None if file is None else file.path
        self.backing.file = -1 if file is None else file.descriptor
        self.backing.on_disk, self._file = self._path is not None, file
        self.sections = <Section*>PyMem_Calloc(len(sections), sizeof(Section))
        if self.sections == NULL:
            raise MemoryError()
        starts, size = [], 0
        for limit, _, _ in sections:
            unit = HUGE_PAGE if limit >= 2 * HUGE_PAGE else PAGE
            starts.append((size + unit - 1) // unit * unit)
            size = starts[-1] + (limit + unit - 1) // unit * unit
        if size >= 1 << 62 or not self._find_addresses(size + 2 * HUGE_PAGE):
            raise MemoryError(f"cannot reserve {size:,} bytes of address space for the buffer"
                              f"{limits.naming_ulimits('-v')}")
        cdef char* base = self._mapping + (HUGE_PAGE - <size_t>self._mapping % HUGE_PAGE)
        for index, (limit, offset, number) in enumerate(sections):
            self.sections[index] = Section(base + <size_t>starts[index], whole_pages(limit), 0,
                                           offset, number)
        self._section_count = len(sections)

    cdef bint _find_addresses(self, size_t size) except -1:
        """Reserve them. Where that would count against a limit, only mark both their ends."""
        cdef char* first = <char*><size_t>address_space.unreserved_range(size)
        self._size, self.backing.reserved = size, first == NULL
        if self.backing.reserved:
            self._mapping = rm_region_reserve(size)
        elif not rm_region_map(first, PAGE, -1, 0, False):
            if rm_region_map(first + size - PAGE, PAGE, -1, 0, False):
                rm_region_release(first, PAGE)
            else:
                self._mapping = first
        return self._mapping != NULL

    def __dealloc__(self):
        cdef size_t index
        if self._mapping != NULL and self.backing.reserved:
            rm_region_release(self._mapping, self._size)
        elif self._mapping != NULL:  # what lies between the pieces may be another's
            rm_region_release(self._mapping, PAGE)
            rm_region_release(self._mapping + self._size - PAGE, PAGE)
            for index in range(self._section_count):
                if self.sections[index].mapped:
                    rm_region_release(self.sections[index].start, self.sections[index].mapped)
        PyMem_Free(self.sections)

    cdef object shortage(self, str outcome):
        """The exception for a commit that failed."""
        return limits.shortage(self.backing.error, self._path, outcome)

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
