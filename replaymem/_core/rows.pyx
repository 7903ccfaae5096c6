"""Copies of whole rows of NumPy arrays, which NumPy makes a value at a time when they are short."""

cimport numpy as cnp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from .arrays cimport data, is_plain
from .gather cimport Format, Gather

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


cdef inline void _copy_strided(char* out, size_t out_stride, const char* source, size_t stride,
                               size_t count, size_t size, size_t word) noexcept nogil:
    cdef size_t offset, last = size - word
    for _ in range(count):
        offset = 0
        while offset < last:
            memcpy(out + offset, source + offset, word)
            offset += word
        memcpy(out + last, source + last, word)
        out += out_stride
        source += stride


def copy_rows(cnp.ndarray source not None, cnp.ndarray out not None):
    """`out[:] = source`, for arrays of one shape and dtype that do not overlap."""
    cdef size_t size = source[:1].nbytes
    if not (8 <= size <= 256 and cnp.PyArray_SAMESHAPE(source, out) and source.dtype == out.dtype
            and not out.dtype.hasobject and cnp.PyArray_ISWRITEABLE(out)
            and is_plain(source[:1]) and is_plain(out[:1])):
        out[...] = source
    else:
        _copy_strided(data(out), out.strides[0], data(source), source.strides[0], len(source),
                      size, 8)
