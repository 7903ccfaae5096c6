"""Commits memory ahead of an add, so that the add itself cannot fail. Needs the ring's lock."""

from libc.errno cimport ENOMEM
from libc.stdint cimport uint32_t, uint64_t

from .packed cimport chunks_for, compress_to_scratch
from .region cimport Backing, commit
from .ring cimport Ring, Steps
from .slots cimport Slots, high_water_after
from .states cimport has_room, is_shift

cdef enum:
    MOST_GROWTH_BYTES = 1 << 24
    HUGE_BYTES = 1 << 22


cdef bint _commit_array(Backing* backing, const Slots* slots, char* start, size_t width,
                        uint64_t count) noexcept nogil:
    # Private memory is free until touched, and a small first piece would not get huge pages.
    cdef size_t least = min(slots.reserved * width, <size_t>HUGE_BYTES) if backing.file < 0 else 0
    return commit(backing, start, slots.free.committed * width, max(<size_t>count * width, least))


cdef bint commit_slots(Backing* backing, Slots* slots, uint64_t count) noexcept nogil:
    if count > slots.free.committed:
        if not (_commit_array(backing, slots, <char*>slots.links, sizeof(uint32_t), count)
                and _commit_array(backing, slots, slots.contents, slots.slot_bytes, count)):
            return False
        slots.free.committed = count
    return True


cdef bint _grow(Backing* backing, Slots* slots, uint64_t taken) noexcept nogil:
    cdef uint64_t needed = high_water_after(slots, taken)
    if needed <= slots.free.committed:
        return True
    if needed > slots.reserved:
        backing.error = ENOMEM
        return False
    cdef uint64_t spare = min(needed // 4 + 16, MOST_GROWTH_BYTES // (slots.slot_bytes + 4))
    return commit_slots(backing, slots, min(needed + spare, <uint64_t>slots.reserved))


cdef bint _grow_key(Backing* backing, Slots* slots, uint64_t frames, uint64_t whole_frames,
                    uint64_t chunks) noexcept nogil:
    return _grow(backing, slots, frames) and (slots.chunks == NULL or _grow(
        backing, slots.chunks, chunks + whole_frames * chunks_for(slots, slots.frame_bytes)))


cdef bint make_room(Ring* ring, uint64_t states) noexcept nogil:
    """For so many more states, even if they share no frame and none compresses."""
    cdef Slots* slots
    cdef uint64_t frames
    cdef int key
    for key in range(ring.key_count):
        slots = ring.keys + key
        frames = states * slots.depth
        if not (has_room(slots, frames) or _grow_key(ring.backing, slots, frames, frames, 0)):
            return False
    return True


cdef bint _grow_for_episode(Backing* backing, Slots* slots, const char* states,
                            size_t steps) noexcept nogil:
    """Work out what the episode will really take, and leave room for one worst step more."""
    cdef size_t size = slots.frame_bytes, depth = slots.depth, state, frame, first
    cdef uint64_t frames = 2 * depth, chunks = 0
    cdef int packed
    for state in range(steps + 1):
        first = depth - 1 if state and is_shift(slots, states - depth * size, states) else 0
        frames += depth - first
        for frame in range(first, depth if slots.chunks != NULL else 0):
            packed = compress_to_scratch(slots, states + frame * size)
            chunks += chunks_for(slots, <size_t>packed if packed > 0 else size)
        states += depth * size
    return _grow_key(backing, slots, frames, 2 * depth, chunks)


cdef bint make_room_for_episode(Ring* ring, const Steps* steps) noexcept nogil:
    """In a file, room that goes unused is still taken, and the worst case is far too much."""
    if ring.backing.file < 0:
        return make_room(ring, steps.count + 1)
    cdef Slots* slots
    cdef int key
    for key in range(ring.key_count):
        slots = ring.keys + key
        if not (has_room(slots, (<uint64_t>steps.count + 3) * slots.depth)
                or _grow_for_episode(ring.backing, slots, steps.states[key], steps.count)):
            return False
    return True
