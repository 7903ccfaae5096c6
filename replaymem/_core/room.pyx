"""Commits memory ahead of an add, so that the add itself cannot fail. Needs the ring's lock."""

from libc.errno cimport ENOMEM
from libc.stdint cimport uint32_t, uint64_t

from .packed cimport chunks_for
from .region cimport Backing, commit
from .ring cimport Ring
from .slots cimport Slots

cdef enum:
    MOST_GROWTH_BYTES = 1 << 24


cdef bint commit_slots(Backing* backing, Slots* slots, uint64_t count) noexcept nogil:
    cdef size_t held = slots.free.committed
    if count > held:
        if not (commit(backing, <char*>slots.links, held * sizeof(uint32_t),
                       count * sizeof(uint32_t))
                and commit(backing, slots.contents, held * slots.slot_bytes,
                           count * slots.slot_bytes)):
            return False
        slots.free.committed = count
    return True


cdef inline uint64_t _high_water_after(const Slots* slots, uint64_t taken) noexcept nogil:
    if slots.free.high_water >= slots.eager:
        taken -= min(taken, <uint64_t>slots.free.count)
    taken += slots.free.high_water
    return taken if slots.capped else min(taken, <uint64_t>slots.reserved)


cdef inline bint _has_room(const Slots* slots, uint64_t frames) noexcept nogil:
    return _high_water_after(slots, frames) <= slots.free.committed and (
        slots.chunks == NULL
        or _high_water_after(slots.chunks, frames * chunks_for(slots, slots.frame_bytes))
        <= slots.chunks.free.committed)


cdef bint _grow(Backing* backing, Slots* slots, uint64_t taken) noexcept nogil:
    cdef uint64_t needed = _high_water_after(slots, taken)
    if needed <= slots.free.committed:
        return True
    if needed > slots.reserved:
        backing.error = ENOMEM
        return False
    cdef uint64_t spare = min(needed // 4 + 16, MOST_GROWTH_BYTES // (slots.slot_bytes + 4))
    return commit_slots(backing, slots, min(needed + spare, <uint64_t>slots.reserved))


cdef bint make_room(Ring* ring, uint64_t states) noexcept nogil:
    """For so many more states, even if they share no frame and none compresses."""
    cdef Slots* slots
    cdef uint64_t frames
    cdef int key
    for key in range(ring.key_count):
        slots = ring.keys + key
        frames = states * slots.depth
        if _has_room(slots, frames):
            continue
        if not _grow(ring.backing, slots, frames):
            return False
        if slots.chunks != NULL and not _grow(ring.backing, slots.chunks,
                                              frames * chunks_for(slots, slots.frame_bytes)):
            return False
    return True
