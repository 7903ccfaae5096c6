"""The compiled methods of `ReplayBuffer`. Each file that is included adds some, by a subclass."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ..store.engine cimport Engine
from ..store.ring cimport Ring, row_count

cnp.import_array()


cdef int64_t _count_rows(Ring* ring, void* unused) noexcept nogil:
    return row_count(ring)


@cython.auto_pickle(False)
cdef class BufferBase:
    """Each call holds its own reference to the engine, so closing cannot pull it away."""

    cdef Engine _held
    cdef bint _closed

    cdef inline Engine _open(self):
        if self._held is not None:
            return self._held
        if self._closed:
            raise ValueError("the buffer is closed")
        raise RuntimeError("ReplayBuffer.__init__ has not been called")

    def _attach(self, Engine engine not None):
        self._held = engine

    def _detach(self):
        if self._held is not None:
            self._held.stop_waiting()
        self._held, self._closed = None, True

    @property
    def _engine(self):
        return self._open()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._held is None

    def __len__(self):
        return self._open().inspect(_count_rows, NULL, False)


include "accepting.pxi"
include "adding.pxi"
include "sampling.pxi"
include "windows.pxi"
include "goals.pxi"
include "priorities.pxi"
include "updating.pxi"
include "episodes.pxi"
