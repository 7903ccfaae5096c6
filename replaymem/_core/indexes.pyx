"""The engine's index draws, for arrays that are not in a ring."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, int64_t

from .arrays cimport data
from .draw cimport Stream, draw_global, next_below

import numpy as np

from .coerce import to_count, to_indexes

cnp.import_array()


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
            draw_global(entropy, 4, UINT32_MAX)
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
