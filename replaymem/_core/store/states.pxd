# A state is `depth` frames, named by the slot of its newest, and states share frames.
# Everything here is O(depth) and needs the ring's lock.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from .bounds cimport bounded
from .packed cimport chunks_for, pack_frame, release_chunks, unpack_frame
from .slots cimport Slots, has_slots, link_at, release_slot, slot_at, take_slot


cdef inline size_t state_offset(const Slots* slots, size_t index) noexcept nogil:
    """In an array of whole states."""
    return index * slots.depth * slots.frame_bytes


cdef inline bint has_room(const Slots* slots, uint64_t frames) noexcept nogil:
    """Whether so many more frames would lie in committed memory, even if none compresses."""
    return has_slots(slots, frames) and (slots.chunks == NULL or has_slots(
        slots.chunks, frames * chunks_for(slots, slots.frame_bytes)))


cdef inline uint32_t store_frame(Slots* slots, uint32_t previous, const char* frame) noexcept nogil:
    """Store a frame after the one at `previous`. Returns its slot."""
    cdef uint32_t slot = take_slot(slots)
    slots.links[slot] = previous
    if slots.chunks == NULL:
        memcpy(slot_at(slots, slot), frame, slots.frame_bytes)
    else:
        pack_frame(slots, slot, frame)
    return slot


cdef inline uint32_t store_frames(Slots* slots, uint32_t previous, const char* frames,
                                  uint32_t count) noexcept nogil:
    """The same for several, oldest first. Returns the newest's slot."""
    cdef uint32_t index
    for index in range(count):
        previous = store_frame(slots, previous, frames + index * slots.frame_bytes)
    return previous


cdef inline void release_frame(Slots* slots, uint32_t slot) noexcept nogil:
    if slots.chunks != NULL:
        release_chunks(slots, slot)
    release_slot(slots, slot)


cdef inline void trace_state(const Slots* slots, uint32_t state, uint32_t* out) noexcept nogil:
    """Write the slots of a state's frames, oldest first."""
    cdef uint32_t index = slots.depth - 1
    out[index] = bounded(state, slots.free.high_water)
    while index:
        state = link_at(slots, state)
        index -= 1
        out[index] = bounded(state, slots.free.high_water)


cdef inline const char* _frame(const Slots* slots, uint32_t slot) noexcept nogil:
    if slots.chunks == NULL:
        return slot_at(slots, slot)
    unpack_frame(slots, slot, slots.scratch, slots.scratch + slots.frame_bytes)
    return slots.scratch


cdef inline bint state_equals(const Slots* slots, uint32_t state,
                              const char* frames) noexcept nogil:
    cdef size_t size = slots.frame_bytes
    cdef uint32_t index = slots.depth - 1
    while memcmp(_frame(slots, state), frames + index * size, size) == 0:
        if index == 0:
            return True
        state = link_at(slots, state)
        index -= 1
    return False


cdef inline bint is_shift(const Slots* slots, const char* frames,
                          const char* next_frames) noexcept nogil:
    return slots.depth > 1 and memcmp(frames + slots.frame_bytes, next_frames,
                                      (slots.depth - 1) * slots.frame_bytes) == 0


cdef inline bint shares_frames(const Slots* slots, uint32_t state,
                               uint32_t next_state) noexcept nogil:
    """Whether `next_state` is `state` shifted by one frame, and was stored as such."""
    return slots.depth > 1 and link_at(slots, next_state) == state
