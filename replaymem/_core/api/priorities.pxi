# The method of `ReplayBuffer` that turns new priorities into masses in the sum tree.

cimport cython
cimport numpy as cnp
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, pow
from libc.stdint cimport int64_t, uint32_t

from ..read.gather cimport Gather
from ..store.engine cimport Engine
from ..store.prefetch cimport prefetch
from ..store.ring cimport REFUSED, Ring, advance, position_of
from ..store.tree cimport MAX_MASS, refresh_leaves
from ..values.shapes cimport data, is_plain

import numpy as np
from numpy.typing import ArrayLike

from ..._util.coerce import to_indexes, to_stored

cdef object FLOAT64 = np.dtype(np.float64)

cdef struct Change:
    int64_t id
    double priority, mass

cdef struct Update:
    size_t count
    const Change* changes
    uint32_t* leaves  # scratch
    int64_t refused_id


cdef int64_t _apply(Ring* ring, void* request) noexcept nogil:
    cdef Update* update = <Update*>request
    cdef int64_t tail = ring.header.tail
    cdef uint32_t leaf, start = position_of(ring, tail)
    cdef size_t index, applied = 0
    cdef const Change* change
    for index in range(update.count):
        change = update.changes + index
        if not 0 <= change.id < ring.header.head:
            update.refused_id = change.id
            return REFUSED
        if change.id >= tail:
            prefetch(ring.tree.levels[0] + advance(ring, start, change.id - tail))
    for index in range(update.count):
        change = update.changes + index
        if change.id >= tail:
            leaf = advance(ring, start, change.id - tail)
            ring.tree.levels[0][leaf] = change.mass
            update.leaves[applied] = leaf
            applied += 1
            if change.priority > ring.header.max_priority:
                ring.header.max_priority, ring.header.max_mass = change.priority, change.mass
    ring.header.stale_updates += update.count - applied
    refresh_leaves(&ring.tree, update.leaves, applied)
    return 0


cdef int _update_priorities(Engine engine, object ids, object priorities) except -1:
    if engine.alpha is None:
        raise ValueError("this buffer has no priorities; build it with alpha=")
    if not (is_plain(ids) and cnp.PyArray_TYPE(<cnp.ndarray>ids) == cnp.NPY_INT64):
        ids = to_indexes("ids", ids)
    if not (is_plain(priorities)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>priorities, <cnp.ndarray>ids)
            and cnp.PyArray_TYPE(<cnp.ndarray>priorities) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)):
        ids = ids.copy()  # converting can run any code
        priorities = to_stored("priorities", priorities, ids.shape, FLOAT64)

    cdef Update update
    update.count = cnp.PyArray_SIZE(<cnp.ndarray>ids)
    cdef Gather memory = Gather.create(update.count, 0)
    cdef Change* changes = <Change*>memory.scratch(sizeof(Change))
    update.changes, update.leaves = changes, <uint32_t*>memory.scratch(sizeof(uint32_t))
    cdef const int64_t* id_values = <const int64_t*>data(<cnp.ndarray>ids)
    cdef const char* values = data(<cnp.ndarray>priorities)
    cdef bint single = cnp.PyArray_TYPE(<cnp.ndarray>priorities) == cnp.NPY_FLOAT32
    cdef double priority, mass, alpha = engine.alpha, max_mass = MAX_MASS
    cdef size_t index
    for index in range(update.count):
        priority = (<const float*>values)[index] if single else (<const double*>values)[index]
        if not 0 <= priority < INFINITY:
            raise ValueError(f"priorities must be finite and not negative, got {priority} "
                             f"for id {id_values[index]}")
        mass = max(pow(priority, alpha), DBL_MIN) if priority else 0
        if mass > max_mass:
            raise ValueError(f"priorities to the power alpha must be at most {max_mass}, "
                             f"got {priority} for id {id_values[index]}")
        changes[index] = Change(id_values[index], priority, mass)
    if engine.write(_apply, &update, update.count > 4096) == REFUSED:
        raise ValueError(f"ids holds {update.refused_id}, which was never issued; "
                         f"the next id is {engine.counters()['head']}")
    return 0


@cython.auto_pickle(False)
cdef class BufferPriorities(BufferSampling):
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        A priority that is negative or not finite refuses the whole call.
        """
        _update_priorities(self._open(), ids, priorities)
