"""The engine's draws, copies and sums, for plain arrays that are not in a ring."""

cimport cython
cimport numpy as cnp
from libc.errno cimport EINTR, errno
from libc.stdint cimport UINT32_MAX, int64_t, uint32_t

from .read.choose.global_stream cimport draw_global
from .read.gather cimport Gather
from .store.stream cimport Stream, next_below
from .values.columns cimport new_array, read_shape
from .values.format cimport Format
from .values.shapes cimport Shape, data, is_plain

import os

import numpy as np

from .._util.coerce import to_count, to_indexes

cnp.import_array()

cdef extern from "planes.h" nogil:
    void rm_move_planes(char* out, const char* source, size_t pixels, bint splits)

cdef extern from "write_at.h" nogil:
    void rm_reserve(int file, int64_t size)
    int64_t rm_write_at(int file, const char* bytes, int64_t size, int64_t offset)


@cython.final
@cython.auto_pickle(False)
cdef class Draws:
    """A random stream. With no seed it is seeded from NumPy's global one.

    `generator` is a NumPy generator on the same seed, for anything that is not an index.
    """

    cdef Stream _stream
    cdef readonly object generator

    def __cinit__(self, seed=None):
        cdef int64_t[4] entropy
        if seed is None:
            draw_global(np.random.get_bit_generator(), entropy, 4, UINT32_MAX)
            seed = list(entropy)
        elif isinstance(seed, np.random.Generator):
            seed = seed.integers(UINT32_MAX, size=4).tolist()
        else:
            seed = to_count("seed", seed)
        for_indexes, for_others = np.random.SeedSequence(seed).spawn(2)
        self._stream.words = for_indexes.generate_state(4, np.uint64).tolist()
        self.generator = np.random.default_rng(for_others)

    def below(self, bounds, size=None):
        """Integers, each uniform below its bound. `bounds` is broadcast to `size`."""
        cdef cnp.ndarray drawn = to_indexes(
            "bounds", bounds if size is None else np.broadcast_to(bounds, size))
        cdef int64_t* values = <int64_t*>data(drawn)
        cdef Py_ssize_t index
        for index in range(cnp.PyArray_SIZE(drawn)):
            if not 1 <= values[index] <= <int64_t>UINT32_MAX:
                raise ValueError(f"cannot draw an index below {values[index]}")
            values[index] = next_below(&self._stream, values[index])
        return drawn


def take(cnp.ndarray source not None, index):
    """`source[index]`, for a contiguous array. A large result has recycled memory."""
    if not is_plain(source) or source.dtype.hasobject:
        raise ValueError("take needs a contiguous numeric array")
    cdef cnp.ndarray rows = index.astype(np.uint32).ravel()
    out = empty(index.shape + (<object>source).shape[1:], source.dtype)
    if len(rows) == 0:
        return out
    if rows.max() >= len(source):
        raise IndexError(f"index {rows.max()} is out of range for {len(source)} rows")
    cdef size_t size = source.nbytes // len(source)
    cdef Format format = Format(1, size, size, size, 0, NULL, NULL)
    cdef Gather gather = Gather.create(len(rows), 1)
    gather.add(&format, data(source), size, <const uint32_t*>data(rows), 1, data(out))
    with nogil:
        gather.run()
    return out


def discount_backward(cnp.ndarray values not None, cnp.ndarray ends not None,
                      cnp.ndarray after not None, double gamma):
    """Turn float64 rewards into returns, in place. `after` is the row that follows the last."""
    cdef Py_ssize_t index, size = cnp.PyArray_SIZE(values), width = cnp.PyArray_SIZE(after)
    if not (is_plain(values) and is_plain(ends) and is_plain(after) and ends.dtype == bool
            and values.dtype == after.dtype == np.float64 and cnp.PyArray_SAMESHAPE(values, ends)
            and (<object>values).shape[1:] == (<object>after).shape):
        raise ValueError("discount_backward needs contiguous arrays that match")
    cdef double* returns = <double*>data(values)
    cdef const double* last = <double*>data(after)
    cdef const char* ended = data(ends)
    cdef double later
    with nogil:
        for index in range(size - 1, -1, -1):
            later = returns[index + width] if index + width < size else last[index + width - size]
            if not ended[index]:
                returns[index] += gamma * later


def move_planes(cnp.ndarray out not None, cnp.ndarray source not None, bint splits):
    """Split an image's pixels of three bytes into three planes, or join them."""
    cdef size_t size = cnp.PyArray_NBYTES(out)
    if not (cnp.PyArray_ISCARRAY(out) and cnp.PyArray_ISCARRAY_RO(source) and size % 3 == 0
            and cnp.PyArray_TYPE(out) == cnp.PyArray_TYPE(source) == cnp.NPY_UINT8
            and <size_t>cnp.PyArray_NBYTES(source) == size):
        raise ValueError("the images must be contiguous, of uint8, and of one size")
    cdef char* target = data(out)
    cdef const char* pixels = data(source)
    with nogil:
        rm_move_planes(target, pixels, size // 3, splits)


def empty(shape, dtype):
    """As `np.empty`, from recycled memory if it is large."""
    cdef Shape dims, scalar
    read_shape(&dims, shape)
    scalar.ndim = 0
    return new_array(&dims, &scalar, np.dtype(dtype))


def reserve(int descriptor, int64_t size):
    """Say how long a file will be, so that scattered writes need not each find room."""
    with nogil:
        rm_reserve(descriptor, size)


def write_at(int descriptor, list offsets not None, list arrays not None):
    """Write contiguous arrays into a file. The GIL is released just once, since another thread
    that is busy keeps it for milliseconds each time.
    """
    cdef cnp.ndarray array, table = np.empty((len(arrays), 3), np.int64)
    cdef int64_t* piece = <int64_t*>data(table)  # an address, a size and an offset
    cdef int64_t* end = piece + 3 * len(arrays)
    cdef int64_t written = 0
    cdef int error = 0
    for index, (offset, array) in enumerate(zip(offsets, arrays, strict=True)):
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            raise ValueError("write_at needs contiguous arrays")
        table[index] = <int64_t><size_t>data(array), array.nbytes, offset
    with nogil:
        while piece < end and error in (0, EINTR):
            written = rm_write_at(descriptor, <char*><size_t>piece[0], piece[1], piece[2])
            error, written = errno if written < 0 else 0, max(written, 0)
            piece[0] += written
            piece[1] -= written
            piece[2] += written
            piece += 3 * (piece[1] == 0)
    if error:
        raise OSError(error, os.strerror(error))
