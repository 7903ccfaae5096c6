# cython: boundscheck=False, wraparound=False
"""Counts, means and sums of squared deviations, worked out in one pass and merged stably."""

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite

from .values.columns cimport vector_kernels_chosen
from .values.shapes cimport data, is_plain

import numpy as np

from .._util.coerce import to_real, to_reals

cnp.import_array()


cdef extern from "moments.h" nogil:
    ctypedef void (*Summer "rm_summer")(const char*, size_t, size_t, size_t, double*, double*,
                                        double*) noexcept nogil
    Summer rm_find_summer(char kind, size_t itemsize, bint wide)

cdef enum:
    BLOCK_ROWS = 256  # an outlier in a block's first row costs at most this factor of precision
    TILE_COLUMNS = 512  # the running sums stay in the first-level cache


cdef void _merge(double count, double* mean, double* m2, double added, const double* added_mean,
                 const double* added_m2, size_t columns) noexcept nogil:
    """The pairwise update of Chan, Golub and LeVeque."""
    cdef double delta, share = added / (count + added), weight = count * share
    cdef size_t index
    for index in range(columns):
        delta = added_mean[index] - mean[index]
        mean[index] += delta * share
        m2[index] += added_m2[index] + delta * weight * delta


cdef void _accumulate(Summer summer, const char* batch, size_t itemsize, size_t rows,
                      size_t columns, double* mean, double* m2) noexcept nogil:
    cdef double[TILE_COLUMNS] shift, sums, squares
    cdef size_t block, tile, index, row, column, height, width
    cdef double offset
    for block in range((rows + BLOCK_ROWS - 1) // BLOCK_ROWS):
        row = block * BLOCK_ROWS
        height = min(rows - row, <size_t>BLOCK_ROWS)
        for tile in range((columns + TILE_COLUMNS - 1) // TILE_COLUMNS):
            column = tile * TILE_COLUMNS
            width = min(columns - column, <size_t>TILE_COLUMNS)
            summer(batch + (row * columns + column) * itemsize, height, columns, width, shift,
                   sums, squares)
            for index in range(width):
                offset = sums[index] / height
                shift[index] += offset
                squares[index] -= sums[index] * offset
                if squares[index] < 0:
                    squares[index] = 0
            _merge(row, mean + column, m2 + column, height, shift, squares, width)


@cython.final
cdef class Moments:
    """An immutable summary of samples. `m2` is the sum of squared deviations from the mean."""

    cdef readonly double count
    cdef readonly tuple shape
    cdef cnp.ndarray _values  # the means, and then m2
    cdef size_t _size

    def __cinit__(self, shape, count=0.0, mean=None, m2=None):
        self._values = np.zeros((2, *shape))
        self.shape, self._size = (<object>self._values).shape[1:], self._values.size // 2
        self.count = to_real("the count", count)
        if mean is None and m2 is None:
            return
        for row, (name, value) in enumerate([("the mean", mean), ("the spread", m2)]):
            array = to_reals(name, value)
            if array.shape != self.shape:
                raise ValueError(f"{name} has shape {array.shape}, expected {self.shape}")
            self._values[row] = array
        if not self._is_finite() or (self._values[1] < 0).any():
            raise ValueError("the mean and the spread must be finite, and the spread not negative")

    cdef inline double* _means(self) noexcept:
        return <double*>data(self._values)

    cdef bint _is_finite(self) noexcept:
        cdef const double* values = self._means()
        cdef size_t index
        cdef bint finite = isfinite(self.count)
        for index in range(2 * self._size):
            finite &= values[index] - values[index] == 0
        return finite

    @property
    def mean(self):
        return self._values[0, ...].copy()

    @property
    def m2(self):
        return self._values[1, ...].copy()

    @staticmethod
    def of(batch):
        """The moments of an array's rows."""
        cdef cnp.ndarray array = _summable(batch)
        if array.ndim == 0:
            raise ValueError("a batch needs a leading axis, got a single number")
        cdef Moments result = Moments((<object>array).shape[1:])
        cdef size_t rows = array.shape[0], itemsize = cnp.PyArray_ITEMSIZE(array)
        cdef Summer summer = _summer_for(array)
        cdef const char* values = data(array)
        cdef double* mean = result._means()
        result.count = rows
        if result._size:
            with nogil:
                _accumulate(summer, values, itemsize, rows, result._size, mean, mean + result._size)
        if not result._is_finite():
            bad = np.argwhere(~np.isfinite(array))
            if len(bad):
                place = tuple(bad[0].tolist())
                raise ValueError(f"the batch holds {array[place]} at {place}; it must be finite")
            raise ValueError("the values are too far apart for float64 to hold the variance")
        return result

    def merged(self, Moments other not None):
        """The moments of both sets of samples together."""
        if other.shape != self.shape:
            raise ValueError(f"the samples have shape {other.shape}, expected {self.shape}")
        if other.count == 0 or self.count == 0:
            return other if other.count else self
        cdef Moments result = Moments(self.shape)
        cdef double* mean = result._means()
        cnp.PyArray_CopyInto(result._values, self._values)
        result.count = self.count + other.count
        _merge(self.count, mean, mean + self._size, other.count, other._means(),
               other._means() + self._size, self._size)
        if not result._is_finite():
            raise ValueError("the values are too far apart for float64 to hold the variance")
        return result

    def __reduce__(self):
        return Moments, (self.shape, self.count, self.mean, self.m2)


cdef Summer _summer_for(cnp.ndarray array) noexcept:
    return rm_find_summer(array.descr.kind, cnp.PyArray_ITEMSIZE(array), vector_kernels_chosen())


cdef cnp.ndarray _summable(batch):
    if is_plain(batch) and _summer_for(batch) != NULL:
        return batch
    cdef cnp.ndarray array = to_reals("the batch", batch)
    dtype = array.dtype.newbyteorder("=") if _summer_for(array) != NULL else np.float64
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C", "A", "E"])
