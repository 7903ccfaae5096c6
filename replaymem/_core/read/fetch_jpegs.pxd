# Gives a batch its JPEG frames. The gather copies only their stored bytes, so a batch that must be
# drawn again has cost little, and nothing is ever decoded under the lock.

from libc.stdint cimport uint32_t
from libc.stdlib cimport free, malloc

from ..store.packed cimport Packed, join_chunks, packed_at, size_of
from ..store.slots cimport NO_SLOT, Slots
from .unpack cimport request_chunks


# The frames of one array of a batch.
cdef struct JpegFetch:
    const Slots* slots
    const uint32_t* index
    size_t count
    Packed* found  # as they were, since a writer may reuse their slots
    char* bytes  # end to end; NULL if there was no memory
    JpegFetch* next


cdef inline size_t _size(const JpegFetch* fetch, size_t frame) noexcept nogil:
    return min(<size_t>size_of(fetch.found[frame]), fetch.slots.most_bytes)


cdef inline void fetch_jpegs(JpegFetch* fetch, bint requests_pages) noexcept nogil:
    """For the whole list. It needs no lock."""
    cdef size_t frame, total
    while fetch != NULL:
        total = 0
        for frame in range(fetch.count):
            fetch.found[frame] = packed_at(fetch.slots, fetch.index[frame])[0]
            total += _size(fetch, frame)
            if requests_pages:
                request_chunks(fetch.slots, fetch.index[frame], NO_SLOT)
        free(fetch.bytes)
        fetch.bytes, total = <char*>malloc(total + 1), 0
        for frame in range(fetch.count if fetch.bytes != NULL else 0):
            total += join_chunks(fetch.slots, fetch.found[frame], fetch.bytes + total)
        fetch = fetch.next


cdef inline list list_jpegs(const JpegFetch* fetch, dict by_slot):
    """Each frame's stored bytes. Those of one slot are one object, which `by_slot` keeps."""
    cdef const char* source = fetch.bytes
    cdef list frames = []
    cdef size_t frame
    if source == NULL:
        raise MemoryError("not enough memory for the batch's JPEG frames")
    for frame in range(fetch.count):
        slot = fetch.index[frame]
        if slot not in by_slot:
            by_slot[slot] = source[:_size(fetch, frame)]
        frames.append(by_slot[slot])
        source += _size(fetch, frame)
    return frames
