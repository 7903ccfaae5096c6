# The texts that rows have, each stored once. A row's column holds the slot of its text.
#
# A text counts its uses, and goes with the last. It is whole before any row names it, and is
# released only once that row is gone or overwritten. So a repair needs nothing but the live rows.
# Needs the ring's lock.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from ..values.format cimport Encoded
from .packed cimport chunks_for
from .slots cimport NO_SLOT, Slots, link_at, release_slot, slot_at, take_slot


# The slots are also the buckets of a hash table, which so grows with them. A used slot links to
# the next text of its bucket.
cdef struct Text:
    uint64_t uses  # 0 if the slot is free
    uint32_t hash, size, first_chunk
    uint32_t bucket  # the first text of the bucket that has this slot's number, or NO_SLOT


cdef inline Text* text_at(const Slots* texts, uint32_t slot) noexcept nogil:
    return <Text*>slot_at(texts, slot)


cdef inline uint32_t* _bucket_of(const Slots* texts, uint32_t hash) noexcept nogil:
    """There are as many as the largest power of two that the slots have reached."""
    cdef uint32_t mask = texts.free.high_water >> 1
    cdef int shift
    for shift in range(5):
        mask |= mask >> (1 << shift)
    return &text_at(texts, hash & mask).bucket


cdef inline void _link_text(Slots* texts, uint32_t slot) noexcept nogil:
    cdef uint32_t* bucket = _bucket_of(texts, text_at(texts, slot).hash)
    texts.links[slot], bucket[0] = bucket[0], slot


cdef inline void fill_buckets(Slots* texts) noexcept nogil:
    cdef uint32_t slot
    for slot in range(texts.free.high_water):
        text_at(texts, slot).bucket = NO_SLOT
    for slot in range(texts.free.high_water):
        if text_at(texts, slot).uses:
            _link_text(texts, slot)


cdef inline bint _equals(const Slots* texts, const Text* text, const Encoded* new) noexcept nogil:
    if text.hash != new.hash or text.size != new.size:
        return False
    cdef const Slots* chunks = texts.chunks
    cdef uint32_t chunk = text.first_chunk
    cdef size_t done = 0
    while done < new.size:
        if memcmp(slot_at(chunks, chunk), new.bytes + done,
                  min(new.size - done, chunks.slot_bytes)):
            return False
        chunk, done = link_at(chunks, chunk), done + chunks.slot_bytes
    return True


cdef inline uint32_t hold_text(Slots* texts, const Encoded* new) noexcept nogil:
    """Count its uses, and store it if it is new. There must be room. Returns its slot."""
    cdef uint32_t reached = texts.free.high_water
    cdef uint32_t slot = _bucket_of(texts, new.hash)[0] if reached else NO_SLOT
    while slot != NO_SLOT:
        if _equals(texts, text_at(texts, slot), new):
            text_at(texts, slot).uses += new.uses
            return slot
        slot = texts.links[slot]

    slot = take_slot(texts)
    cdef Slots* chunks = texts.chunks
    cdef Text* text = text_at(texts, slot)
    cdef uint32_t* link = &text.first_chunk
    cdef size_t done = 0
    text.uses, text.hash, text.size = new.uses, new.hash, new.size
    while done < new.size:
        link[0] = take_slot(chunks)
        memcpy(slot_at(chunks, link[0]), new.bytes + done, min(new.size - done, chunks.slot_bytes))
        link, done = chunks.links + link[0], done + chunks.slot_bytes
    if slot == reached and reached & (reached + 1) == 0:  # the buckets have doubled
        fill_buckets(texts)
    else:
        _link_text(texts, slot)
    return slot


cdef inline void release_text(Slots* texts, uint32_t slot) noexcept nogil:
    """Count one use less."""
    cdef Text* text = text_at(texts, slot)
    text.uses -= 1
    if text.uses:
        return
    cdef uint32_t* link = _bucket_of(texts, text.hash)
    while link[0] != slot:
        link = texts.links + link[0]
    link[0] = texts.links[slot]
    cdef uint32_t following, chunk = text.first_chunk
    for _ in range(chunks_for(texts, text.size)):
        following = link_at(texts.chunks, chunk)
        release_slot(texts.chunks, chunk)
        chunk = following
    release_slot(texts, slot)


cdef inline void join_text(const Slots* texts, const Text* text, char* out) noexcept nogil:
    cdef const Slots* chunks = texts.chunks
    cdef uint32_t chunk = text.first_chunk
    cdef size_t done = 0
    while done < text.size:
        memcpy(out + done, slot_at(chunks, chunk), min(text.size - done, chunks.slot_bytes))
        chunk, done = link_at(chunks, chunk), done + chunks.slot_bytes
