"""Copies of whole rows of NumPy arrays, which NumPy makes a value at a time when they are short."""

cimport numpy as cnp
from libc.stdint cimport uint32_t

from .arrays cimport data, is_plain
from .gather cimport Format, Gather, copy_words

cnp.import_array()


def take(cnp.ndarray source not None, cnp.ndarray index not None, cnp.ndarray out not None):
    """`out[:] = source[index]`, for contiguous arrays of one dtype and a uint32 index."""
    if not (is_plain(source) and is_plain(out) and cnp.PyArray_ISWRITEABLE(out)
            and source.dtype == out.dtype and not source.dtype.hasobject
            and (<object>out).shape == (len(index), *(<object>source).shape[1:])):
        raise ValueError("take needs contiguous numeric arrays that match")
    cdef cnp.ndarray rows = index.astype("uint32", casting="equiv").reshape(len(index))
    if len(rows) == 0:
        return
    if rows.max() >= len(source):
        raise IndexError(f"index {rows.max()} is out of range for {len(source)} rows")
    cdef size_t size = source.nbytes // len(source)
    cdef Format format = Format(1, size, size, size, 0, NULL)
    cdef Gather gather = Gather.create(len(rows), 1)
    gather.add(&format, data(source), size, <const uint32_t*>data(rows), 1, data(out))
    with nogil:
        gather.run()


def copy_rows(cnp.ndarray source not None, cnp.ndarray out not None):
    """`out[:] = source`, for arrays of one shape and dtype that do not overlap."""
    cdef Py_ssize_t row
    cdef size_t size = source[:1].nbytes
    if not (8 <= size <= 256 and cnp.PyArray_SAMESHAPE(source, out) and source.dtype == out.dtype
            and not out.dtype.hasobject and cnp.PyArray_ISWRITEABLE(out)
            and is_plain(source[:1]) and is_plain(out[:1])):
        out[...] = source
    else:
        for row in range(cnp.PyArray_DIM(source, 0)):
            copy_words(data(out) + row * out.strides[0], data(source) + row * source.strides[0],
                       size, 8)
