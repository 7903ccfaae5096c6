# The frames of one observation key: a slot array and its first-in first-out free list.
#
# A state is `depth` frames, named by the slot of its newest. `links` serves both kinds
# of slot: a used one links to the frame before it, a free one to the next free one.
# Everything here is O(depth) and needs the ring's lock.

from libc.stdint cimport uint32_t
from libc.string cimport memcmp, memcpy


cdef struct FreeList:
    uint32_t high_water  # slots from here up have never been used
    uint32_t committed  # slots from here up have no memory yet
    uint32_t first, last, count

cdef struct Slots:
    FreeList* free
    uint32_t* links
    char* frames
    size_t frame_bytes
    uint32_t depth
    uint32_t eager  # fresh slots are preferred to freed ones up to here
    uint32_t reserved  # the most that any sequence of adds can need


cdef inline char* frame_at(const Slots* slots, uint32_t slot) noexcept nogil:
    return slots.frames + slot * slots.frame_bytes


cdef inline uint32_t take_slot(Slots* slots) noexcept nogil:
    cdef FreeList* free = slots.free
    cdef uint32_t slot = free.first
    if free.count == 0 or free.high_water < slots.eager:
        free.high_water += 1
        return free.high_water - 1
    free.first = slots.links[slot]
    free.count -= 1
    return slot


cdef inline void release_slot(Slots* slots, uint32_t slot) noexcept nogil:
    cdef FreeList* free = slots.free
    if free.count:
        slots.links[free.last] = slot
    else:
        free.first = slot
    free.last = slot
    free.count += 1


cdef inline uint32_t store_frames(Slots* slots, uint32_t previous, const char* frames,
                                  uint32_t count) noexcept nogil:
    """Store frames, oldest first, after the one at `previous`. Returns the newest's slot."""
    cdef uint32_t slot, index
    for index in range(count):
        slot = take_slot(slots)
        slots.links[slot] = previous
        memcpy(frame_at(slots, slot), frames + index * slots.frame_bytes, slots.frame_bytes)
        previous = slot
    return previous


cdef inline void trace_state(const Slots* slots, uint32_t state, uint32_t* out) noexcept nogil:
    """Write the slots of a state's frames, oldest first."""
    cdef uint32_t index = slots.depth - 1
    out[index] = state
    while index:
        state = slots.links[state]
        index -= 1
        out[index] = state


cdef inline bint state_equals(const Slots* slots, uint32_t state,
                              const char* frames) noexcept nogil:
    cdef size_t size = slots.frame_bytes
    cdef uint32_t index = slots.depth - 1
    while memcmp(frame_at(slots, state), frames + index * size, size) == 0:
        if index == 0:
            return True
        state = slots.links[state]
        index -= 1
    return False


cdef inline bint shares_frames(const Slots* slots, uint32_t state,
                               uint32_t next_state) noexcept nogil:
    """Whether `next_state` is `state` shifted by one frame, and was stored as such."""
    return slots.depth > 1 and slots.links[next_state] == state
