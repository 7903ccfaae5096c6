# What a pause holds and writers wait at, when they may be in different processes.

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from .lock cimport (
    RM_BUSY,
    RM_INHERITED,
    rm_lock_release,
    rm_lock_repaired,
    rm_lock_try,
    rm_lock_wait,
)
from .ring cimport Header


@cython.final
@cython.auto_pickle(False)
cdef class SharedGate:
    """Acts as a `threading.RLock`. A holder's pauses end with its process."""

    cdef Region _region  # keeps the header mapped
    cdef Header* _header

    def __init__(self):
        raise TypeError("only an engine makes a gate")

    @staticmethod
    cdef SharedGate create(Region region, Header* header):
        cdef SharedGate gate = SharedGate.__new__(SharedGate)
        gate._region, gate._header = region, header
        return gate

    def acquire(self, bint blocking=True):
        cdef int outcome = rm_lock_try(&self._header.gate)
        while outcome == RM_BUSY:
            if not blocking:
                return False
            PyErr_CheckSignals()
            with nogil:
                outcome = rm_lock_wait(&self._header.gate)
        if outcome == RM_INHERITED:
            self._header.pauses = 0
            rm_lock_repaired(&self._header.gate)
        return True

    def release(self):
        rm_lock_release(&self._header.gate)
