# The methods of `ReplayBuffer` that overwrite the values of live rows.

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ..read.plans cimport DETACH_STEPS
from ..store.engine cimport Engine
from ..store.journal cimport is_saving, make_room_for_notes, note_bytes, note_reward, wait_for_save
from ..store.rewrite cimport Rewrite, note_rewrite, rewrite_rows
from ..store.ring cimport REFUSED, Ring, find_unissued, position_of, row_at
from ..values.columns cimport DETACH_BYTES, read_shape
from ..values.shapes cimport Shape, data, set_length

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from ..._util.coerce import to_indexes


cdef struct Overwrite:
    Py_ssize_t unissued  # the index of an id that was refused
    bint rehearses
    Rewrite rewrite

cdef struct Relabelling:
    int64_t first, count
    const float* rewards


cdef int64_t _overwrite(Ring* ring, void* pointer) noexcept nogil:
    cdef Overwrite* request = <Overwrite*>pointer
    request.unissued = find_unissued(ring, request.rewrite.ids, request.rewrite.count)
    if request.unissued >= 0:
        return REFUSED
    if request.rehearses:
        return 0
    if is_saving(ring) and not note_rewrite(ring, &request.rewrite):
        return wait_for_save(ring)
    ring.header.relabelled |= request.rewrite.rewards != NULL
    return rewrite_rows(ring, &request.rewrite)


cdef int64_t _relabel(Ring* ring, void* request) noexcept nogil:
    cdef const Relabelling* change = <Relabelling*>request
    cdef int64_t id, stop = change.first + change.count
    cdef int64_t unread = (min(stop, ring.header.saving.stop)
                           - max(change.first, ring.header.saving.unread))
    if unread > 0 and not make_room_for_notes(ring, unread, note_bytes(sizeof(float))):
        return wait_for_save(ring)
    ring.header.relabelled = True
    for id in range(max(change.first, ring.header.tail), min(stop, ring.header.head)):
        note_reward(ring, id)
        row_at(ring, position_of(ring, id)).reward = change.rewards[id - change.first]
    return 0


@cython.auto_pickle(False)
cdef class BufferUpdating(BufferPriorities):
    def update(self, ids: ArrayLike, *, reward: ArrayLike | None = None,
               extras: Mapping[str, Any] | None = None) -> int:
        """Overwrite the rewards of rows, and any of their extras.

        Each value leads with the shape of `ids`. Of repeated ids the last wins. An id that has
        been evicted is skipped, and counted in ``stats()["stale_updates"]``. Whoever reads a row
        finds these values all old or all new, even if this process is killed.

        Returns
        -------
        int
            How many entries of `ids` named a live row.
        """
        return self._update(ids, reward, extras, False)

    def _update(self, ids, reward, extras, bint rehearses):
        """A rehearsal refuses what the real call would, and changes nothing."""
        cdef Engine engine = self._open()
        cdef cnp.ndarray rewards, wanted = to_indexes("ids", ids)
        cdef Shape rows
        read_shape(&rows, (<object>wanted).shape)
        cdef Overwrite request
        cdef Rewrite* rewrite = &request.rewrite
        request.rehearses, rewrite.rewards, rewrite.column_count = rehearses, NULL, 0
        rewrite.count, rewrite.ids = cnp.PyArray_SIZE(wanted), <const int64_t*>data(wanted)
        if reward is not None:
            rewards = _copy(_accept_rewards(reward, &rows))
            rewrite.rewards = <const float*>data(rewards)
        cdef list leaves = []
        if extras is not None:
            engine.extras.accept_some(extras, &rows, leaves)
        cdef size_t size = 0
        cdef Py_ssize_t index
        for index, leaf in enumerate(leaves, engine.ring.column_count - len(leaves)):
            if leaf is not None:
                rewrite.columns[rewrite.column_count] = engine.ring.columns[index]
                rewrite.values[rewrite.column_count] = _bytes(
                    leaf, engine.row_columns[index], rewrite.count)
                rewrite.column_count += 1
                size += rewrite.count * engine.ring.columns[index].size
        cdef int64_t written = engine.write(
            _overwrite, &request,
            size >= DETACH_BYTES or rewrite.count >= DETACH_STEPS or engine.ring.backing.on_disk)
        if written == REFUSED:
            raise _never_issued(engine, rewrite.ids[request.unissued])
        return written

    def _check_rewards(self, rewards, Py_ssize_t count):
        cdef Shape rows
        set_length(&rows, count)
        return _accept_rewards(rewards, &rows)

    def _set_rewards(self, int64_t first_id, rewards):
        """Overwrite the rewards of consecutive ids, skipping those that are gone."""
        cdef Engine engine = self._open()
        cdef cnp.ndarray checked = self._check_rewards(rewards, len(rewards))
        cdef Relabelling change = Relabelling(first_id, len(checked), <const float*>data(checked))
        engine.write(_relabel, &change, True)
