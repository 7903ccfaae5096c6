"""Overwrites the priorities, rewards and extras of a `ReplayBuffer`'s live rows."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t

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
from ..store.rewrite cimport Rewrite, note_rewrite, rewrite_rows
from ..store.ring cimport (
    REFUSED,
    Priority,
    Ring,
    advance,
    find_unissued,
    keep_priority,
    position_of,
    raise_ceiling,
    row_at,
)
from ..store.tree cimport refresh_leaves
from ..values.columns cimport DETACH_BYTES, Texts, read_shape
from ..values.shapes cimport Shape, data, is_plain
from .accepting cimport accept_rewards, alpha_of, bad_priority, bytes_of, copied, weigh_priority
from .with_texts cimport write_with_texts

import numpy as np

from ..._util.coerce import to_indexes, to_stored

cnp.import_array()

cdef enum:
    NO_ROW = -1  # the id of a final step, which an update skips

cdef struct Change:
    int64_t id
    Priority priority

cdef struct Update:
    size_t count
    const Change* changes
    uint32_t* leaves  # scratch
    bint rehearses
    int64_t refused_id

cdef struct Overwrite:
    Py_ssize_t unissued  # the index of an id that was refused
    bint rehearses
    Rewrite rewrite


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


cdef int64_t _apply(Ring* shared, void* request) noexcept nogil:
    cdef Update update = (<Update*>request)[0]  # no write can alias the local copies
    cdef Ring ring = shared[0]
    cdef int64_t id, tail = ring.header.tail, head = ring.header.head
    cdef uint32_t start = position_of(&ring, tail)
    cdef double* masses = ring.tree.levels[0]
    cdef size_t index, live = 0, skipped = 0
    for index in range(update.count):
        id = update.changes[index].id
        skipped += id == NO_ROW
        if not NO_ROW <= id < head:
            (<Update*>request).refused_id = id
            return REFUSED
        if id >= tail:
            update.leaves[live] = advance(&ring, start, id - tail)
            prefetch(masses + update.leaves[live])
            prefetch(<char*>row_at(&ring, update.leaves[live]) + ring.priority_offset)
            live += 1
    if update.rehearses:
        return 0
    if is_saving(&ring) and not _note_masses(shared, <Update*>request):
        return wait_for_save(shared)
    _log_changes(&ring, update.leaves, live)
    live = 0
    for index in range(update.count):
        if update.changes[index].id >= tail:
            masses[update.leaves[live]] = update.changes[index].priority.mass
            keep_priority(&ring, update.leaves[live], update.changes[index].priority.value)
            raise_ceiling(ring.header, update.changes[index].priority)
            live += 1
    ring.header.stale_updates += update.count - live - skipped
    refresh_leaves(&shared.tree, update.leaves, live)
    return 0


cdef object _never_issued(Engine engine, int64_t id):
    return ValueError(f"ids holds {id}, which was never issued; "
                      f"the next id is {engine.counters()['head']}")


cpdef int update_priorities(Engine engine, ids, priorities, bint rehearses) except -1:
    cdef double priority, alpha = alpha_of(engine)
    if not (is_plain(ids) and cnp.PyArray_TYPE(<cnp.ndarray>ids) == cnp.NPY_INT64):
        ids = to_indexes("ids", ids)
    if not (is_plain(priorities)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>priorities, <cnp.ndarray>ids)
            and cnp.PyArray_TYPE(<cnp.ndarray>priorities) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)):
        ids = ids.copy()  # converting can run any code
        priorities = to_stored("priorities", priorities, ids.shape, np.dtype(np.float64))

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
        if not weigh_priority(&changes[index].priority, priority, alpha):
            raise bad_priority("priorities", priority, f" for id {id_values[index]}")
    if engine.write(_apply, &update, update.count > 4096) == REFUSED:
        raise _never_issued(engine, update.refused_id)
    return 0


cdef int64_t _overwrite(Ring* ring, void* pointer) noexcept nogil:
    cdef Overwrite* request = <Overwrite*>pointer
    cdef const int64_t* ids = request.rewrite.ids
    cdef size_t start = 0, skipped = 0
    cdef Py_ssize_t found = find_unissued(ring, ids, request.rewrite.count)
    while found >= 0:
        request.unissued = start + found
        if ids[request.unissued] != NO_ROW:
            return REFUSED
        start, skipped = request.unissued + 1, skipped + 1
        found = find_unissued(ring, ids + start, request.rewrite.count - start)
    if request.rehearses:
        return 0
    if is_saving(ring) and not note_rewrite(ring, &request.rewrite):
        return wait_for_save(ring)
    ring.header.relabelled |= request.rewrite.rewards != NULL
    cdef size_t written = rewrite_rows(ring, &request.rewrite)
    ring.header.stale_updates -= skipped  # it took them for evicted
    return written


cdef cnp.ndarray _last_of_each(ids):
    """Whether no later entry has the same id."""
    last = np.zeros(ids.size, bool)
    last[ids.size - 1 - np.unique(ids.ravel()[::-1], return_index=True)[1]] = True
    return last


def update(Engine engine not None, ids, reward, extras, bint rehearses):
    """A rehearsal refuses what the real call would, and changes nothing."""
    cdef cnp.ndarray rewards, wanted = to_indexes("ids", ids)
    cdef Shape rows
    read_shape(&rows, (<object>wanted).shape)
    cdef Overwrite request
    cdef Rewrite* rewrite = &request.rewrite
    request.rehearses, rewrite.rewards, rewrite.column_count = rehearses, NULL, 0
    rewrite.count, rewrite.ids = cnp.PyArray_SIZE(wanted), <const int64_t*>data(wanted)
    if reward is not None:
        rewards = copied(accept_rewards(reward, &rows))
        rewrite.rewards = <const float*>data(rewards)
    cdef list leaves = []
    if extras is not None:
        engine.extras.accept_some(extras, &rows, leaves)
    cdef size_t size = 0
    cdef Py_ssize_t index
    for index, leaf in enumerate(leaves, engine.ring.column_count - len(leaves)):
        if leaf is not None:
            rewrite.columns[rewrite.column_count] = engine.ring.columns[index]
            rewrite.values[rewrite.column_count] = bytes_of(
                leaf, engine.row_columns[index], rewrite.count)
            rewrite.column_count += 1
            size += rewrite.count * engine.ring.columns[index].size
    cdef bint slow = (size >= DETACH_BYTES or rewrite.count >= DETACH_STEPS
                      or engine.ring.backing.on_disk)
    cdef int64_t written
    if engine.ring.texts == NULL or rehearses or Texts not in map(type, leaves):
        written = engine.write(_overwrite, &request, slow)
    else:
        wins = _last_of_each(wanted)
        written = write_with_texts(engine, _overwrite, &request, slow, leaves, rewrite.ids,
                                   <const uint8_t*>data(wins))
    if written == REFUSED:
        raise _never_issued(engine, rewrite.ids[request.unissued])
    return written
