# A pool: an array of equal slots with a first-in first-out free list. It holds the frames of one
# observation field, texts, the chunks of either, or the index's episodes or nodes.
#
# `links` serves both kinds of slot: a free one links to the next free one, a used frame to the
# frame before it, and a used chunk to the chunk after it. Free slots that are *held* for some use
# are in a second list, which runs through their contents. Needs the ring's lock.

from libc.stdint cimport INT32_MAX, uint32_t, uint64_t

from .bounds cimport bounded
from .region cimport Section


cdef extern from "<stdint.h>":
    const uint32_t NO_SLOT "UINT32_MAX"

cdef struct FreeList:
    uint32_t high_water  # slots from here up have never been used
    uint32_t committed  # slots from here up have no memory yet
    uint32_t first, last, count  # the count includes those that are held
    uint32_t first_held, last_held, held
    uint32_t[6] spare  # 0 until some release has a use for it
    uint64_t filled_bytes  # of the used slots, if they are chunks

# The contents of a held slot. Its link would be one more cache miss.
cdef packed struct Held:
    uint32_t use, next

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


cdef inline Held* held_at(const Slots* slots, uint32_t slot) noexcept nogil:
    return <Held*>slot_at(slots, slot)


cdef inline uint32_t take_held_slot(Slots* slots) noexcept nogil:
    cdef FreeList* free = slots.free
    cdef uint32_t slot = free.first_held
    free.first_held = held_at(slots, slot).next
    free.held -= 1
    free.count -= 1
    return slot


cdef inline uint32_t take_slot(Slots* slots) noexcept nogil:
    cdef FreeList* free = slots.free
    cdef uint32_t slot = free.first
    if free.count == free.held or free.high_water < slots.eager:
        if free.held and free.high_water == slots.mapped:
            return take_held_slot(slots)
        free.high_water += 1
        return bounded(free.high_water - 1, slots.mapped)
    free.first = slots.links[bounded(slot, free.high_water)]
    free.count -= 1
    return slot


cdef inline void release_slot(Slots* slots, uint32_t slot) noexcept nogil:
    cdef FreeList* free = slots.free
    if free.count != free.held:
        slots.links[free.last] = slot
    else:
        free.first = slot
    free.last = bounded(slot, free.high_water)
    free.count = bounded(free.count, free.high_water) + 1


cdef inline void hold_slot(Slots* slots, uint32_t slot, uint32_t use) noexcept nogil:
    """Release it, but so that `take_slot` leaves it while a free or an unused one is at hand."""
    cdef FreeList* free = slots.free
    if slots.slot_bytes < sizeof(Held):
        release_slot(slots, slot)
        return
    held_at(slots, slot).use = use
    if free.held:
        held_at(slots, free.last_held).next = slot
    else:
        free.first_held = slot
    free.last_held = bounded(slot, free.high_water)
    free.held += 1
    free.count = bounded(free.count, free.high_water) + 1


cdef inline void empty_free_list(Slots* slots) noexcept nogil:
    slots.free.count = slots.free.held = 0
