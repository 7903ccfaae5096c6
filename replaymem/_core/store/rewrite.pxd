# Overwrites the rewards and columns of live rows. Needs the ring's lock.
#
# In a file, each row's old values are put aside first, so a writer that dies leaves none half new.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from .journal cimport is_unread, make_room_for_notes, note_bytes, note_old
from .lock cimport rm_order_stores
from .ring cimport (
    MAX_FIELDS,
    Bytes,
    Ring,
    Row,
    Span,
    Undo,
    advance,
    position_of,
    prefetch_row,
    row_at,
)


cdef struct Rewrite:
    size_t count
    const int64_t* ids  # all issued
    const float* rewards  # or NULL
    int column_count
    Span[MAX_FIELDS] columns  # in the record's order
    Bytes[MAX_FIELDS] values


cdef inline bint note_rewrite(Ring* ring, const Rewrite* change) noexcept nogil:
    """Note what it would overwrite, for the save that is under way. False if there is no room."""
    cdef size_t index, unread = 0, each = note_bytes(sizeof(float)) * (change.rewards != NULL)
    cdef int number
    for index in range(change.count):
        unread += is_unread(ring, change.ids[index])
    for number in range(change.column_count):
        each += note_bytes(change.columns[number].size)
    if not make_room_for_notes(ring, unread, each):
        return False
    for index in range(change.count):
        if change.rewards != NULL:
            note_old(ring, change.ids[index], sizeof(Row) - sizeof(float), sizeof(float))
        for number in range(change.column_count):
            note_old(ring, change.ids[index], change.columns[number].offset,
                     change.columns[number].size)
    return True


cdef inline void _put_aside(Ring* ring, const Rewrite* change, uint32_t position) noexcept nogil:
    cdef Undo* undo = &ring.header.undo
    cdef const Row* row = row_at(ring, position)
    cdef const Span* last = change.columns + change.column_count - 1
    undo.start, undo.stop = change.columns[0].offset, last.offset + last.size
    undo.reward = row.reward
    memcpy(ring.undo_bytes, <const char*>row + undo.start, undo.stop - undo.start)
    rm_order_stores()
    undo.row = position + 1
    rm_order_stores()


cdef inline void _rewrite_row(Ring* ring, const Rewrite* change, size_t index,
                              uint32_t position) noexcept nogil:
    cdef Row* row = row_at(ring, position)
    cdef const Span* column
    cdef int number
    if ring.undo_bytes != NULL and change.column_count:  # a reward alone is one store
        _put_aside(ring, change, position)
    if change.rewards != NULL:
        row.reward = change.rewards[index]
    for number in range(change.column_count):
        column = change.columns + number
        memcpy(<char*>row + column.offset, change.values[number] + index * column.size, column.size)
    rm_order_stores()
    ring.header.undo.row = 0
    rm_order_stores()


cdef inline void _log_rows(Ring* ring, const Rewrite* change, uint32_t start) noexcept nogil:
    """The counter goes first, so that no reader takes an entry that is gone for one it missed."""
    cdef int64_t first = ring.header.rewrites, tail = ring.header.tail
    cdef size_t index
    ring.header.rewrites += change.count
    rm_order_stores()
    for index in range(change.count if ring.rewrite_log_size else 0):
        ring.rewrite_log[(first + index) & (ring.rewrite_log_size - 1)] = advance(
            ring, start, max(change.ids[index] - tail, 0))
    rm_order_stores()


cdef inline size_t rewrite_rows(Ring* ring, const Rewrite* change) noexcept nogil:
    """Returns how many of the ids were live."""
    cdef int64_t tail = ring.header.tail
    cdef uint32_t start = position_of(ring, tail)
    cdef size_t index, written = 0
    if change.column_count:
        _log_rows(ring, change, start)
    for index in range(change.count):
        if index + 8 < change.count and change.ids[index + 8] >= tail:
            prefetch_row(ring, advance(ring, start, change.ids[index + 8] - tail))
        if change.ids[index] >= tail:
            _rewrite_row(ring, change, index, advance(ring, start, change.ids[index] - tail))
            written += 1
    ring.header.stale_updates += change.count - written
    return written


cdef inline bint undo_rewrite(Ring* ring) noexcept nogil:
    """Put back the row that a dead writer was at. False if the note of it is impossible."""
    cdef Undo* undo = &ring.header.undo
    if undo.row == 0:
        return True
    if not (0 < undo.row <= ring.capacity and ring.undo_bytes != NULL
            and 0 <= undo.start <= undo.stop <= <int64_t>ring.stride):
        return False
    cdef Row* row = row_at(ring, undo.row - 1)
    row.reward = undo.reward
    memcpy(<char*>row + undo.start, ring.undo_bytes, undo.stop - undo.start)
    rm_order_stores()
    undo.row = 0
    return True
