"""The fields of a transition, as columns and as the schemas that nest them."""

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_CheckExact
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_CheckExact
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF, PyObject, PyTypeObject
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_FromObject
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from .format cimport MAX_TEXT_BYTES, Encoded, Kernel
from .kernels cimport choose_kernels, narrowing, rm_use_vector, widening
from .shapes cimport MAX_AXES, Shape, data, has_shape, is_plain, item_count

import reprlib
from collections.abc import Mapping
from math import prod

import numpy as np
from xxhash import xxh3_64_intdigest

from ..._util.coerce import brief, to_objects, to_stored

cnp.import_array()


cdef extern from "interleave.h" nogil:
    void rm_deinterleave(char* frames, const char* stack, size_t depth, size_t unit, size_t runs)

cdef extern from "terms.h" nogil:
    void rm_split_terms(char* frames, const char* history, size_t depth, size_t size,
                        const size_t* terms)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*,
                                void*, int, PyObject*)
    object PyDataMem_SetHandler(object handler)

cdef extern from "recycle.h":
    char rm_recycler

cdef enum:
    RECYCLED_BYTES = 1 << 16  # malloc reuses smaller blocks by itself

cdef object recycler = PyCapsule_New(&rm_recycler, "mem_handler", NULL)
cdef cnp.dtype FLOAT64 = np.dtype(np.float64), INT64 = np.dtype(np.int64)
FRESH = object()


cdef bint vector_kernels_chosen() noexcept nogil:
    return rm_use_vector


def can_widen(cnp.dtype stored not None, cnp.dtype wide not None):
    """Whether values stored as one dtype can be gathered as the other."""
    return widening(stored, wide) != NULL


def use_vector_kernels(bint wanted):
    """Choose between the vector and the portable kernels; True if vector."""
    return choose_kernels(wanted)


use_vector_kernels(True)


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
                  size_t depth=1, bint stack_last=False, terms=None, codec=None):
        self.name, self.shape, self.codec = name, shape, codec
        self.dtype = np.dtype(dtype)
        self.store = self.dtype if store is None else np.dtype(store)
        self.is_text = self.dtype.type_num == cnp.NPY_OBJECT
        if self.is_text:
            self.store = np.dtype(np.uint32)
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
        if terms:
            if min(terms) < 1 or sum(terms) * <object>depth != self.items:
                raise ValueError(f"{name} is not {depth} steps of the terms {brief(terms)}")
            self._terms = np.array([term * self.store.itemsize for term in [*terms, 0]], np.uintp)
            self.format.terms = <const size_t*>data(self._terms)
            self.format.unit = self.format.terms[0]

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
        cdef size_t runs = self.format.size // self.format.unit
        cdef char* out = data(frames)
        cdef const char* source = data(stacks)
        for _ in range(length.dims[0] // self.items):
            if self.format.terms == NULL:
                rm_deinterleave(out, source, self.format.depth, self.format.unit, runs)
            else:
                rm_split_terms(out, source, self.format.depth, self.format.size, self.format.terms)
            out, source = out + self.size, source + self.size
        return frames

    cdef cnp.ndarray output(self, const Shape* leading, object given):
        """A fresh array to gather into, or `given` once it is known to fit."""
        if given is FRESH:
            if self.is_text:
                return cnp.PyArray_EMPTY(leading.ndim, <cnp.npy_intp*>leading.dims, cnp.NPY_OBJECT,
                                         False)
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


@cython.final
@cython.auto_pickle(False)
cdef class Texts:
    """What a column of text accepts, where any other gives an array."""

    @staticmethod
    cdef Texts accept(str name, object value, const Shape* leading):
        cdef Texts texts = Texts.__new__(Texts)
        cdef size_t row, rows = 1, number = 0
        cdef int axis
        for axis in range(leading.ndim):
            rows *= leading.dims[axis]
        cdef list given = ([value] if isinstance(value, str)
                           else to_objects(name, value, _dims(leading)).ravel().tolist())
        cdef size_t count = len(given)
        texts._numbers, texts._encoded = {}, []
        texts.new.each = <Encoded*>PyMem_Calloc(count, sizeof(Encoded))
        texts.new.which = <uint32_t*>PyMem_Calloc(3 * rows, sizeof(uint32_t))
        if texts.new.each == NULL or texts.new.which == NULL:
            raise MemoryError(f"not enough memory for {name}")
        texts.new.slots, texts.new.displaced = texts.new.which + rows, texts.new.which + 2 * rows
        for row in range(rows):
            if row == 0 or (row < count and given[row] is not given[row - 1]):
                number = texts._number(name, given[row])
            texts.new.which[row] = number
            texts.new.each[number].uses += 1
        texts.new.rows = rows
        return texts

    cdef Py_ssize_t _number(self, str name, object text) except -1:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be str, got {type(text).__name__} {brief(text)}")
        text = PyUnicode_FromObject(text)  # a subclass may have its own idea of equality
        cdef size_t number = self._numbers.setdefault(text, self.new.distinct)
        if number < self.new.distinct:
            return number
        cdef bytes encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass")
        if len(encoded) > MAX_TEXT_BYTES:
            raise ValueError(f"{name} has {len(encoded):,} bytes as UTF-8, and the limit is "
                             f"{MAX_TEXT_BYTES:,}")
        self._encoded.append(encoded)
        self.new.each[number] = Encoded(
            encoded, 0, len(encoded), <uint32_t><unsigned long long>xxh3_64_intdigest(encoded), 0)
        self.new.distinct += 1
        self.nbytes += len(encoded)
        return number

    def __dealloc__(self):
        PyMem_Free(self.new.each)
        PyMem_Free(self.new.which)


@cython.final
@cython.auto_pickle(False)
cdef class Schema:
    """A `Column`, or a dict or tuple of schemas. Leaves are listed depth first."""

    def __cinit__(self, str name not None, content not None):
        self._name = name
        if isinstance(content, Column):
            self._leaf = content
        elif isinstance(content, dict):
            self._keys, self._children = tuple(content), tuple(content.values())
        else:
            self._children = tuple(content)
            self._named = type(content) if hasattr(content, "_fields") else None
        self._leaf_count = len(self.columns())

    def columns(self):
        if self._leaf is not None:
            return [self._leaf]
        return [column for child in self._children for column in (<Schema?>child).columns()]

    def paths(self):
        """The keys that lead to each leaf. In a tuple they are indexes."""
        if self._leaf is not None:
            return [()]
        keys = range(len(self._children)) if self._keys is None else self._keys
        return [(key, *path) for key, child in zip(keys, self._children) for path in child.paths()]

    def with_objects(self, names):
        """The same, but that the leaves of these names have one object for each value."""
        if self._leaf is not None:
            return Schema(self._name,
                          Column(self._name, (), object) if self._name in names else self._leaf)
        parts = [child.with_objects(names) for child in self._children]
        return Schema(self._name,
                      self._tuple(parts) if self._keys is None else dict(zip(self._keys, parts)))

    cdef object _parts(self, object value):
        """The value of each child."""
        if self._keys is None:
            if not (isinstance(value, (tuple, list)) and len(value) == len(self._children)):
                raise ValueError(f"{self._name} must be a tuple of {len(self._children)}, "
                                 f"got {reprlib.repr(value)}")
            if self._named is not None and (
                    getattr(value, "_fields", self._named._fields) != self._named._fields):
                raise ValueError(f"{self._name} has the names {brief(value._fields)}, "
                                 f"expected {brief(self._named._fields)}")
            return value
        if not isinstance(value, dict):
            if not isinstance(value, Mapping):
                raise ValueError(f"{self._name} must be a dict with the keys "
                                 f"{brief(list(self._keys))}, got {reprlib.repr(value)}")
            value = dict(value)  # by its keys: a TensorDict counts and iterates over its rows
        parts = [value[key] for key in self._keys if key in value]
        if len(parts) == len(value) == len(self._keys):
            return parts
        faults = [f"lacks the key {brief(key)}" for key in self._keys if key not in value][:2]
        faults += [f"has the unknown key {brief(k)}" for k in value if k not in self._keys][:2]
        raise ValueError(f"{self._name} {' and '.join(faults)}; expected {brief(list(self._keys))}")

    cdef object _tuple(self, list parts):
        return tuple(parts) if self._named is None else self._named._make(parts)

    cdef int accept(self, object value, const Shape* leading, list leaves) except -1:
        """Check `value`, and append each leaf's array in its stored form, or its `Texts`."""
        cdef Py_ssize_t index
        if self._leaf is not None:
            if self._leaf.is_text:
                leaves.append(Texts.accept(self._name, value, leading))
            elif self._leaf.codec is not None and self._leaf.codec.is_stored(value):
                leaves.append(value)
            else:
                leaves.append(self._leaf.accept(value, leading))
        elif self._children or value is not None:
            parts = self._parts(value)
            for index in range(len(self._children)):
                (<Schema>self._children[index]).accept(parts[index], leading, leaves)
        return 0

    cdef object output(self, const Shape* leading, object given, list leaves):
        """Arrays to gather into, nested like the schema and also appended to `leaves`."""
        cdef Py_ssize_t index
        if self._leaf is not None:
            array = self._leaf.output(leading, given)
            leaves.append(array)
            return array
        parts = None if given is FRESH else self._parts(given)
        built = {} if self._keys is not None else [None] * len(self._children)
        for index in range(len(self._children)):
            built[index if self._keys is None else self._keys[index]] = (
                (<Schema>self._children[index]).output(
                    leading, FRESH if parts is None else parts[index], leaves))
        return built if self._keys is not None else self._tuple(built)

    cdef int accept_some(self, object value, const Shape* leading, list leaves) except -1:
        """As `accept`, but a dict may lack keys and a tuple hold None. Their leaves are None."""
        cdef Schema child
        cdef Py_ssize_t index
        if self._leaf is not None:
            return self.accept(value, leading, leaves)
        if self._keys is None:
            parts = [FRESH if part is None else part for part in self._parts(value)]
        elif isinstance(value, Mapping):
            parts = self._parts({**dict.fromkeys(self._keys, FRESH), **value})
        else:
            parts = self._parts(value)
        for index in range(len(self._children)):
            child = <Schema>self._children[index]
            if parts[index] is FRESH:
                leaves += [None] * child._leaf_count
            else:
                child.accept_some(parts[index], leading, leaves)
        return 0

    cdef object output_some(self, const Shape* leading, object picks, object given, list leaves):
        """As `output`, for the leaves that `picks` has true, or for all if it is True.

        The others are None in `leaves` and in a tuple, and absent from a dict.
        """
        cdef Schema child
        cdef Py_ssize_t start = 0
        if picks is True or (picks and all(picks)):
            return self.output(leading, given, leaves)
        if not any(picks):
            leaves += [None] * self._leaf_count
            return None
        parts = []
        if given is FRESH:
            held = [FRESH] * len(self._children)
        else:
            held = self._parts({**dict.fromkeys(self._keys), **given} if self._keys else given)
        for child in self._children:
            parts.append(child.output_some(leading, picks[start:start + child._leaf_count],
                                           held[len(parts)], leaves))
            start += child._leaf_count
        if self._keys is None:
            return self._tuple(parts)
        return {key: part for key, part in zip(self._keys, parts) if part is not None}
