# A state is `depth` frames, named by the slot of its newest, and states share frames.
# Everything here is O(depth) and needs the ring's lock.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from .bounds cimport bounded
from .jpegs cimport DIGEST_BYTES, Jpeg, jpeg_at
from .packed cimport chunks_for, codec_scratch, pack_frame, packed_at, release_packed, unpack_frame
from .slots cimport NO_SLOT, Slots, has_slots, link_at, release_slot, slot_at, take_slot

cdef enum:
    MAX_DEPTH = 1024


cdef inline size_t state_offset(const Slots* slots, size_t index) noexcept nogil:
    """In an array of whole states."""
    return index * slots.depth * slots.frame_bytes


cdef inline bint has_room(const Slots* slots, uint64_t frames) noexcept nogil:
    """Whether so many more frames would lie in committed memory, even if none compresses."""
    return has_slots(slots, frames) and (slots.chunks == NULL or has_slots(
        slots.chunks, frames * chunks_for(slots, slots.most_bytes)))


cdef inline uint32_t store_frame(Slots* slots, uint32_t previous, const char* base,
                                 const char* frame) noexcept nogil:
    """Store a frame after the one at `previous`, which equals `base`. Returns its slot.

    An episode's first frame has no `base`.
    """
    cdef uint32_t slot = take_slot(slots)
    slots.links[slot] = previous
    if slots.chunks == NULL:
        memcpy(slot_at(slots, slot), frame, slots.frame_bytes)
    else:
        pack_frame(slots, slot, frame, base)
    return slot


cdef inline uint32_t store_state(Slots* slots, uint32_t previous, const char* base,
                                 const char* frames) noexcept nogil:
    """The same for all the frames of a state, oldest first. Returns the newest's slot."""
    for _ in range(slots.depth):
        previous = store_frame(slots, previous, base, frames)
        base = frames
        frames += slots.frame_bytes
    return previous


cdef inline void release_frame(Slots* slots, uint32_t slot, uint32_t heir) noexcept nogil:
    """`heir` is the next frame of its episode, or NO_SLOT."""
    if slots.chunks == NULL:
        release_slot(slots, slot)
    else:
        release_packed(slots, slot, heir)


cdef inline uint32_t oldest_frame(const Slots* slots, uint32_t state) noexcept nogil:
    """NO_SLOT if the links are damaged."""
    for _ in range(slots.depth - 1):
        if state < slots.free.high_water:
            state = link_at(slots, state)
    return state if state < slots.free.high_water else NO_SLOT


cdef inline void trace_state(const Slots* slots, uint32_t state, uint32_t* out) noexcept nogil:
    """Write the slots of a state's frames, oldest first."""
    cdef uint32_t index = slots.depth - 1
    out[index] = bounded(state, slots.free.high_water)
    while index:
        state = link_at(slots, state)
        index -= 1
        out[index] = bounded(state, slots.free.high_water)


cdef inline void release_state(Slots* slots, uint32_t state, bint oldest_only,
                               uint32_t heir) noexcept nogil:
    """`heir` is the frame that follows the state's newest, or NO_SLOT."""
    cdef uint32_t[MAX_DEPTH + 1] frames
    cdef uint32_t index
    trace_state(slots, state, frames)
    frames[slots.depth] = heir
    for index in range(1 if oldest_only else slots.depth):
        release_frame(slots, frames[index], frames[index + 1])


cdef inline bint _packed_state_equals(const Slots* slots, uint32_t state,
                                      const char* frames) noexcept nogil:
    cdef uint32_t[MAX_DEPTH + 1] listed
    cdef uint32_t index
    listed[0] = NO_SLOT
    trace_state(slots, state, &listed[1])
    for index in range(slots.depth):
        unpack_frame(slots, listed[index + 1], slots.scratch, codec_scratch(slots), listed[index],
                     slots.scratch)
        if memcmp(slots.scratch, frames + index * slots.frame_bytes, slots.frame_bytes):
            return False
    return True


cdef inline bint _digests_equal(const Slots* slots, uint32_t state,
                                const char* frames) noexcept nogil:
    cdef uint32_t index
    for index in reversed(range(slots.depth)):
        if memcmp(slot_at(slots.chunks, packed_at(slots, state).first_chunk),
                  jpeg_at(frames + index * sizeof(Jpeg)).bytes, DIGEST_BYTES):
            return False
        state = link_at(slots, state)
    return True


cdef inline bint state_equals(const Slots* slots, uint32_t state,
                              const char* frames) noexcept nogil:
    if slots.chunks != NULL:
        if slots.is_jpeg:
            return _digests_equal(slots, state, frames)
        return _packed_state_equals(slots, state, frames)
    cdef size_t size = slots.frame_bytes
    cdef uint32_t index = slots.depth - 1
    while memcmp(slot_at(slots, state), frames + index * size, size) == 0:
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
