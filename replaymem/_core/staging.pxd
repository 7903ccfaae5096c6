cimport cython
cimport numpy as cnp

from .column cimport Column


@cython.final
cdef class Episode:
    cdef Py_ssize_t steps
    cdef cnp.ndarray states, actions, rewards
    cdef str _overflow

    cdef int _put(self, Column column, cnp.ndarray staged, Py_ssize_t row, object value,
                  Py_ssize_t step) except -1


cdef Episode stage_episode(Column state, Column action, Column reward, object initial_state,
                           object sequence)
