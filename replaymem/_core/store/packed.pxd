# Compressed frames, each in a chain of equal chunks.
#
# Any chunk fits any frame, so no memory is stranded as frames change in size or an environment
# stalls. Writing needs the ring's lock. Reading does not: it stays in bounds whatever it finds, and
# the reader checks afterwards that its rows were not evicted.

from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from .slots cimport Slots, link_at, release_slot, slot_at, take_slot


cdef struct Packed:
    uint32_t first_chunk
    uint32_t size  # a frame's own size if it would not compress, and is stored whole


cdef inline Packed* packed_at(const Slots* slots, uint32_t slot) noexcept nogil:
    return <Packed*>slot_at(slots, slot)


cdef inline size_t chunks_for(const Slots* slots, size_t size) noexcept nogil:
    return (size + slots.chunks.slot_bytes - 1) // slots.chunks.slot_bytes


cdef inline void store_packed(Slots* slots, uint32_t slot, const char* data,
                              size_t size) noexcept nogil:
    cdef Slots* chunks = slots.chunks
    cdef uint32_t* link = &packed_at(slots, slot).first_chunk
    cdef size_t done = 0
    packed_at(slots, slot).size = size
    while done < size:
        link[0] = take_slot(chunks)
        memcpy(slot_at(chunks, link[0]), data + done, min(size - done, chunks.slot_bytes))
        link = chunks.links + link[0]
        done += chunks.slot_bytes


cdef inline int compress_to_scratch(Slots* slots, const char* frame) noexcept nogil:
    """The compressed size, or 0 if that would be no smaller."""
    return slots.compress(slots.codec_state, frame, slots.scratch, slots.frame_bytes,
                          slots.frame_bytes - 1, 1)


cdef inline void pack_frame(Slots* slots, uint32_t slot, const char* frame) noexcept nogil:
    cdef int size = compress_to_scratch(slots, frame)
    if size > 0:
        store_packed(slots, slot, slots.scratch, size)
    else:
        store_packed(slots, slot, frame, slots.frame_bytes)


cdef inline void release_chunks(Slots* slots, uint32_t slot) noexcept nogil:
    cdef uint32_t following, chunk = packed_at(slots, slot).first_chunk
    for _ in range(chunks_for(slots, packed_at(slots, slot).size)):
        following = link_at(slots.chunks, chunk)
        release_slot(slots.chunks, chunk)
        chunk = following


cdef inline void join_chunks(const Slots* slots, Packed packed, char* out) noexcept nogil:
    """Write the stored bytes, of which there must be at most a frame's."""
    cdef const Slots* chunks = slots.chunks
    cdef uint32_t chunk = packed.first_chunk, mapped = chunks.mapped
    cdef size_t done = 0
    while done < packed.size and chunk < mapped:
        memcpy(out + done, slot_at(chunks, chunk), min(packed.size - done, chunks.slot_bytes))
        chunk = link_at(chunks, chunk)
        done += chunks.slot_bytes


cdef inline bint unpack_frame(const Slots* slots, uint32_t slot, char* out,
                              char* scratch) noexcept nogil:
    """False if the bytes are no frame. `scratch` has room for one."""
    cdef Packed packed = packed_at(slots, slot)[0]
    cdef int size = slots.frame_bytes
    if packed.size >= slots.frame_bytes:
        join_chunks(slots, Packed(packed.first_chunk, size), out)
        return True
    join_chunks(slots, packed, scratch)
    return slots.decompress(scratch, out, packed.size, size) == size
