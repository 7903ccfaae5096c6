# The methods of `ReplayBuffer` that read priorities, and turn new ones into masses in the sum tree.

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t

from ..read.choose.by_id cimport ById, by_id
from ..read.gather cimport Gather
from ..read.plans cimport DETACH_STEPS
from ..store.engine cimport Engine
from ..store.journal cimport (
    MASS,
    is_saving,
    is_unread,
    make_room_for_notes,
    note_bytes,
    note_old,
    wait_for_save,
)
from ..store.lock cimport rm_order_stores
from ..store.prefetch cimport prefetch
from ..store.ring cimport (
    REFUSED,
    Priority,
    Ring,
    advance,
    keep_priority,
    kept_priority,
    position_of,
    raise_ceiling,
    row_at,
)
from ..store.tree cimport has_leaves, priority_of, refresh_leaves
from ..values.shapes cimport data, is_plain

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.coerce import to_indexes, to_stored


cdef struct Change:
    int64_t id
    Priority priority

cdef struct Update:
    size_t count
    const Change* changes
    uint32_t* leaves  # scratch
    bint rehearses
    int64_t refused_id

cdef struct Lookup:
    ById chosen
    size_t count
    double alpha
    uint32_t* positions  # scratch
    double* out


cdef int64_t _look_up(Ring* ring, void* request) noexcept nogil:
    cdef Lookup* lookup = <Lookup*>request
    cdef size_t index
    cdef uint32_t position
    cdef int status = lookup.chosen.selector.choose(
        &lookup.chosen.selector, ring, lookup.positions, NULL, lookup.count)
    for index in range(lookup.count if has_leaves(&ring.tree) and not status else 0):
        position = lookup.positions[index]
        lookup.out[index] = priority_of(
            ring.tree.levels[0][position], kept_priority(ring, row_at(ring, position)),
            lookup.alpha, ring.header.max_priority)
    return status


cdef inline void _log_changes(Ring* ring, const uint32_t* leaves, size_t count) noexcept nogil:
    """The counter goes first, so that no reader takes an entry that is gone for one it missed."""
    cdef int64_t first = ring.header.mass_changes
    cdef uint32_t* log = ring.mass_log
    cdef size_t index, mask = ring.mass_log_size - 1
    ring.header.mass_changes += count
    rm_order_stores()
    for index in range(count):
        log[(first + index) & mask] = leaves[index]
    rm_order_stores()


cdef bint _note_masses(Ring* ring, const Update* update) noexcept nogil:
    cdef size_t index, unread = 0
    for index in range(update.count):
        unread += is_unread(ring, update.changes[index].id)
    if not make_room_for_notes(ring, 2 * unread, note_bytes(sizeof(double))):
        return False
    for index in range(update.count):
        note_old(ring, update.changes[index].id, MASS, sizeof(double))
        if ring.priority_offset:
            note_old(ring, update.changes[index].id, ring.priority_offset, sizeof(double))
    return True


cdef int64_t _apply(Ring* ring, void* request) noexcept nogil:
    cdef Update update = (<Update*>request)[0]  # no write can alias the local copies
    cdef int64_t id, tail = ring.header.tail, head = ring.header.head
    cdef uint32_t start = position_of(ring, tail)
    cdef double* masses = ring.tree.levels[0]
    cdef size_t index, live = 0
    for index in range(update.count):
        id = update.changes[index].id
        if not 0 <= id < head:
            (<Update*>request).refused_id = id
            return REFUSED
        if id >= tail:
            update.leaves[live] = advance(ring, start, id - tail)
            prefetch(masses + update.leaves[live])
            prefetch(<char*>row_at(ring, update.leaves[live]) + ring.priority_offset)
            live += 1
    if update.rehearses:
        return 0
    if is_saving(ring) and not _note_masses(ring, <Update*>request):
        return wait_for_save(ring)
    _log_changes(ring, update.leaves, live)
    live = 0
    for index in range(update.count):
        if update.changes[index].id >= tail:
            masses[update.leaves[live]] = update.changes[index].priority.mass
            keep_priority(ring, update.leaves[live], update.changes[index].priority.value)
            raise_ceiling(ring.header, update.changes[index].priority)
            live += 1
    ring.header.stale_updates += update.count - live
    refresh_leaves(&ring.tree, update.leaves, live)
    return 0


cdef object _never_issued(Engine engine, int64_t id):
    return ValueError(f"ids holds {id}, which was never issued; "
                      f"the next id is {engine.counters()['head']}")


cdef int _update_priorities(Engine engine, object ids, object priorities, bint rehearses) except -1:
    cdef double priority, alpha = _alpha_of(engine)
    if not (is_plain(ids) and cnp.PyArray_TYPE(<cnp.ndarray>ids) == cnp.NPY_INT64):
        ids = to_indexes("ids", ids)
    if not (is_plain(priorities)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>priorities, <cnp.ndarray>ids)
            and cnp.PyArray_TYPE(<cnp.ndarray>priorities) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)):
        ids = ids.copy()  # converting can run any code
        priorities = to_stored("priorities", priorities, ids.shape, FLOAT64)

    cdef Update update
    update.count, update.rehearses = cnp.PyArray_SIZE(<cnp.ndarray>ids), rehearses
    cdef Gather memory = Gather.create(update.count, 0)
    cdef Change* changes = <Change*>memory.scratch(sizeof(Change))
    update.changes, update.leaves = changes, <uint32_t*>memory.scratch(sizeof(uint32_t))
    cdef const int64_t* id_values = <const int64_t*>data(<cnp.ndarray>ids)
    cdef const char* values = data(<cnp.ndarray>priorities)
    cdef bint single = cnp.PyArray_TYPE(<cnp.ndarray>priorities) == cnp.NPY_FLOAT32
    cdef size_t index
    for index in range(update.count):
        priority = (<const float*>values)[index] if single else (<const double*>values)[index]
        changes[index].id = id_values[index]
        if not _weigh_priority(&changes[index].priority, priority, alpha):
            raise _bad_priority("priorities", priority, f" for id {id_values[index]}")
    if engine.write(_apply, &update, update.count > 4096) == REFUSED:
        raise _never_issued(engine, update.refused_id)
    return 0


@cython.auto_pickle(False)
cdef class BufferPriorities(BufferGoals):
    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of rows as they were set, in the shape of `ids`. Without `alpha`, all 1.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        cdef Engine engine = self._open()
        cdef cnp.ndarray wanted = to_indexes("ids", ids), found = np.ones_like(wanted, np.float64)
        cdef size_t count = cnp.PyArray_SIZE(wanted)
        cdef Gather memory = Gather.create(count, 0)
        cdef Lookup lookup = Lookup(by_id(<const int64_t*>data(wanted)), count, engine.alpha or 0,
                                    <uint32_t*>memory.scratch(sizeof(uint32_t)),
                                    <double*>data(found))
        _raise_refusal(engine, engine.inspect(_look_up, &lookup, count >= DETACH_STEPS),
                       &lookup.chosen.selector)
        return found

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        A priority that is negative or not finite refuses the whole call.
        """
        _update_priorities(self._open(), ids, priorities, False)

    def _rehearse_priorities(self, ids, priorities):
        """Refuse what `update_priorities` would, and change nothing."""
        _update_priorities(self._open(), ids, priorities, True)
