# Keeps the rows that a save has yet to read as they were when it began. Needs the ring's lock.
#
# The save reads the oldest rows first. An add that would evict an unread row waits for it. An
# update first notes the old bytes in a journal, and waits only if that is full.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from .limit cimport ADDS, SAVES, must_wait, rm_wake_all
from .lock cimport rm_order_stores
from .ring cimport ADD_WAITS, JOURNAL_LISTS, SAVE_WAITS, UNSENT, Ring, Saving, position_of, row_at
from .room cimport commit_slots
from .slots cimport Slots

cdef enum:
    MASS = 0  # a note's `start` for the mass, since a record's own first bytes are never noted
    GROWTH_SLOTS = 256

# Its bytes follow it. Notes lie at multiples of 8 bytes, and are named by that multiple plus 1.
cdef struct Note:
    uint32_t earlier  # in the same list, or 0
    uint32_t row  # counted from the save's first
    uint32_t start, size  # in the record


cdef inline bint is_saving(const Ring* ring) noexcept nogil:
    return ring.header.saving.unread < ring.header.saving.stop


cdef inline bint is_unread(const Ring* ring, int64_t id) noexcept nogil:
    return ring.header.saving.unread <= id < ring.header.saving.stop


cdef inline int64_t wait_for_save(Ring* ring) noexcept nogil:
    ring.header.sleepers[SAVES] = 1
    return SAVE_WAITS


cdef inline int64_t hindrance(Ring* ring, int64_t count) noexcept nogil:
    """What an add of so many rows must wait for, or 0."""
    if count and must_wait(ring, ADDS):
        return ADD_WAITS
    if is_saving(ring) and ring.header.head + count - ring.capacity > ring.header.saving.unread:
        return wait_for_save(ring)
    if ring.unsent != NULL and ring.header.head + count - ring.capacity > ring.unsent[0]:
        return UNSENT
    return 0


cdef inline void begin_save(Ring* ring) noexcept nogil:
    cdef Saving* saving = &ring.header.saving
    saving.stop = 0
    rm_order_stores()
    memset(saving.newest, 0, sizeof(saving.newest))
    saving.first = saving.unread = ring.header.tail
    saving.used_bytes = 0
    rm_order_stores()
    saving.stop = ring.header.head


cdef inline void mark_read(Ring* ring, int64_t unread) noexcept nogil:
    ring.header.saving.unread = unread
    if ring.header.sleepers[SAVES]:
        rm_wake_all(ring.header.sleepers + SAVES)


cdef inline uint64_t note_bytes(uint64_t size) noexcept nogil:
    return (sizeof(Note) + size + 7) // 8 * 8


cdef inline bint make_room_for_notes(Ring* ring, uint64_t rows, uint64_t each) noexcept nogil:
    """Half the journal is free at once and the rest as rows are read, so that waits are short."""
    cdef const Saving* saving = &ring.header.saving
    cdef Slots* journal = ring.journal
    cdef double read = <double>(saving.unread - saving.first) / (saving.stop - saving.first)
    cdef double slots = (saving.used_bytes + <double>rows * each) / journal.slot_bytes
    if slots > journal.reserved * (1 + read) / 2:
        return False
    return slots <= journal.mapped or commit_slots(
        ring, journal, min(<uint64_t>slots + GROWTH_SLOTS, <uint64_t>journal.reserved))


cdef inline size_t _list_of(const Saving* saving, int64_t id) noexcept nogil:
    """Each list has an equal run of the save's rows."""
    return (id - saving.first) * JOURNAL_LISTS // (saving.stop - saving.first)


cdef inline void note_old(Ring* ring, int64_t id, uint32_t start, uint32_t size) noexcept nogil:
    """If the row is unread, note part of its record, or its MASS. There must be room."""
    if not is_unread(ring, id):
        return
    cdef Saving* saving = &ring.header.saving
    cdef uint32_t position = position_of(ring, id), name = saving.used_bytes // 8 + 1
    cdef uint32_t* newest = saving.newest + _list_of(saving, id)
    cdef Note* note = <Note*>(ring.journal.contents + saving.used_bytes)
    note[0] = Note(newest[0], id - saving.first, start, size)
    if start == MASS:
        memcpy(note + 1, ring.tree.levels[0] + position, size)
    else:
        memcpy(note + 1, <char*>row_at(ring, position) + start, size)
    saving.used_bytes += note_bytes(size)
    rm_order_stores()
    newest[0] = name
    rm_order_stores()


cdef inline void restore_noted(const Ring* ring, int64_t first, size_t count, char* records,
                               double* masses) noexcept nogil:
    """Into copies of unread rows. A list runs back in time, so the oldest value wins."""
    cdef const Saving* saving = &ring.header.saving
    cdef const Note* note
    cdef size_t number, index
    cdef uint32_t name
    for number in range(_list_of(saving, first), _list_of(saving, first + count - 1) + 1):
        name = saving.newest[number]
        while name:
            note = <const Note*>(ring.journal.contents + 8 * <size_t>(name - 1))
            name, index = note.earlier, saving.first + note.row - first
            if index < count and note.start == MASS:
                memcpy(masses + index, note + 1, note.size)
            elif index < count:
                memcpy(records + index * ring.stride + note.start, note + 1, note.size)
