# A pool: an array of equal slots with a first-in first-out free list. It holds the frames of one
# observation field, texts, the chunks of either, or the index's episodes or nodes.
#
# `links` serves both kinds of slot: a free one links to the next free one, a used frame to the
# frame before it, and a used chunk to the chunk after it. Needs the ring's lock.

from libc.stdint cimport INT32_MAX, uint32_t, uint64_t

from .bounds cimport bounded
from .region cimport Section


cdef extern from "<stdint.h>":
    const uint32_t NO_SLOT "UINT32_MAX"

cdef struct FreeList:
    uint32_t high_water  # slots from here up have never been used
    uint32_t committed  # slots from here up have no memory yet
    uint32_t first, last, count
    uint32_t[9] spare  # 0 until some release has a use for it
    uint64_t filled_bytes  # of the used slots, if they are chunks

cdef struct Slots:
    FreeList* free
    uint32_t* links
    char* contents
    Section* sections  # that of the links, and then that of the contents
    size_t slot_bytes
    uint32_t mapped  # `committed`, as of when this process last held the lock
    uint32_t eager  # fresh slots are preferred to freed ones up to here
    uint32_t reserved
    bint capped  # whether adds could need more than `reserved`
    # The rest is for frames, though texts have `chunks` too.
    size_t frame_bytes  # as a write is given it
    size_t most_bytes  # as it is stored
    uint32_t depth
    bint is_jpeg  # then a write is given a Jpeg for each frame
    Slots* chunks  # NULL unless frames are compressed; then a slot holds a Packed
    char* scratch  # a frame and the codec's scratch, for the lock's holder


cdef inline char* slot_at(const Slots* slots, uint32_t slot) noexcept nogil:
    return slots.contents + bounded(slot, slots.mapped) * slots.slot_bytes


cdef inline uint32_t link_at(const Slots* slots, uint32_t slot) noexcept nogil:
    """A used slot's link. A repair borrows the top bit, while readers outside the lock go on."""
    return slots.links[slot] & INT32_MAX


cdef inline uint64_t high_water_after(const Slots* slots, uint64_t taken) noexcept nogil:
    """The most that it can be once so many more slots are taken."""
    if slots.free.high_water >= slots.eager:
        taken -= min(taken, <uint64_t>slots.free.count)
    taken += slots.free.high_water
    return taken if slots.capped else min(taken, <uint64_t>slots.reserved)


cdef inline bint has_slots(const Slots* slots, uint64_t taken) noexcept nogil:
    """Whether so many more would lie in committed memory."""
    return (slots.free.high_water + taken <= slots.mapped
            or high_water_after(slots, taken) <= slots.mapped)


cdef inline uint32_t slots_in_use(const Slots* slots) noexcept nogil:
    return slots.free.high_water - slots.free.count


cdef inline uint32_t take_slot(Slots* slots) noexcept nogil:
    cdef FreeList* free = slots.free
    cdef uint32_t slot = free.first
    if free.count == 0 or free.high_water < slots.eager:
        free.high_water += 1
        return bounded(free.high_water - 1, slots.mapped)
    free.first = slots.links[bounded(slot, free.high_water)]
    free.count -= 1
    return slot


cdef inline void release_slot(Slots* slots, uint32_t slot) noexcept nogil:
    cdef FreeList* free = slots.free
    if free.count:
        slots.links[free.last] = slot
    else:
        free.first = slot
    free.last = bounded(slot, free.high_water)
    free.count = bounded(free.count, free.high_water) + 1
