# Compressed frames, each in a list of equal chunks.
#
# Any chunk fits any frame, so no memory is stranded as frames change in size or an environment
# stalls. Writing needs the ring's lock. Reading does not: it stays in bounds whatever it finds, and
# the reader checks afterwards that its rows were not evicted.

from libc.stdint cimport INT32_MAX, uint32_t
from libc.string cimport memcpy

from .codec cimport DELTA_SIZE_BITS, OLDEST_AGE, Coded, decode, encode, padded
from .jpegs cimport Jpeg, jpeg_at
from .prefetch cimport prefetch, prefetch_span
from .slots cimport NO_SLOT, Slots, link_at, release_slot, slot_at, take_slot


cdef struct Packed:
    uint32_t first_chunk
    uint32_t form  # a key frame's size; or the top bit, and below it a delta's age and its size


cdef inline Packed* packed_at(const Slots* slots, uint32_t slot) noexcept nogil:
    return <Packed*>slot_at(slots, slot)


cdef inline uint32_t age_of(Packed packed) noexcept nogil:
    return packed.form >> DELTA_SIZE_BITS & OLDEST_AGE if packed.form > INT32_MAX else 0


cdef inline uint32_t size_of(Packed packed) noexcept nogil:
    return packed.form & ((1 << DELTA_SIZE_BITS) - 1 if packed.form > INT32_MAX else INT32_MAX)


cdef inline uint32_t age_at(const Slots* slots, uint32_t slot) noexcept nogil:
    """0 for NO_SLOT too."""
    return 0 if slot == NO_SLOT else age_of(packed_at(slots, slot)[0])


cdef inline size_t chunks_for(const Slots* slots, size_t size) noexcept nogil:
    return (size + slots.chunks.slot_bytes - 1) // slots.chunks.slot_bytes


cdef inline char* codec_scratch(const Slots* slots) noexcept nogil:
    return slots.scratch + padded(slots.frame_bytes)


cdef inline void store_packed(Slots* slots, uint32_t slot, Coded coded) noexcept nogil:
    cdef Slots* chunks = slots.chunks
    cdef uint32_t* link = &packed_at(slots, slot).first_chunk
    cdef size_t done = 0
    packed_at(slots, slot).form = coded.size | (
        <uint32_t>1 << 31 | coded.age << DELTA_SIZE_BITS if coded.age else <uint32_t>0)
    chunks.free.filled_bytes += coded.size
    while done < coded.size:
        link[0] = take_slot(chunks)
        memcpy(slot_at(chunks, link[0]), coded.bytes + done,
               min(coded.size - done, chunks.slot_bytes))
        link = chunks.links + link[0]
        done += chunks.slot_bytes


cdef inline void pack_frame(Slots* slots, uint32_t slot, const char* frame,
                            const char* base) noexcept nogil:
    """`base` is what the frame that `slot` links to holds, or NULL at an episode's start."""
    cdef Jpeg jpeg
    if slots.is_jpeg:
        jpeg = jpeg_at(frame)
        store_packed(slots, slot, Coded(jpeg.bytes, jpeg.size, 0))
        return
    cdef uint32_t base_age = 0 if base == NULL else age_at(slots, link_at(slots, slot))
    store_packed(slots, slot, encode(frame, slots.frame_bytes, base, base_age,
                                     slots.chunks.slot_bytes, codec_scratch(slots)))


cdef inline uint32_t trace_chain(const Slots* slots, uint32_t slot, uint32_t stop,
                                 uint32_t* chain) noexcept nogil:
    """List a frame and those that it depends on, newest first, as far as its key frame or `stop`.

    Returns how many, and starts loading them. `chain` has room for OLDEST_AGE + 1.
    """
    cdef uint32_t count = 0
    cdef Packed packed
    while slot < slots.mapped and count <= OLDEST_AGE:
        chain[count] = slot
        count += 1
        packed = packed_at(slots, slot)[0]
        if slot == stop:
            break
        warm_chunks(slots, packed)
        if not age_of(packed):
            break
        slot = link_at(slots, slot)
    return count


cdef inline size_t span_of(const Slots* slots, Packed packed) noexcept nogil:
    """How many bytes from its first chunk on hold a frame, if its chunks lie together."""
    cdef const Slots* chunks = slots.chunks
    if packed.first_chunk >= chunks.mapped:
        return 0
    return min(<size_t>size_of(packed), (chunks.mapped - packed.first_chunk) * chunks.slot_bytes)


cdef inline void warm_chunks(const Slots* slots, Packed packed) noexcept nogil:
    if span_of(slots, packed):
        prefetch(slots.chunks.links + packed.first_chunk)
        prefetch_span(slot_at(slots.chunks, packed.first_chunk),
                      min(span_of(slots, packed), <size_t>1024))


cdef inline void _release_chunks(Slots* slots, Packed packed) noexcept nogil:
    cdef uint32_t following, chunk = packed.first_chunk
    slots.chunks.free.filled_bytes -= size_of(packed)
    for _ in range(chunks_for(slots, size_of(packed))):
        following = link_at(slots.chunks, chunk)
        release_slot(slots.chunks, chunk)
        chunk = following


cdef inline void release_packed(Slots* slots, uint32_t slot, uint32_t heir) noexcept nogil:
    """`heir` is the next frame of its episode, or NO_SLOT. A chain goes with its last frame."""
    if age_at(slots, heir):
        return
    cdef uint32_t[OLDEST_AGE + 1] chain
    cdef uint32_t index, count = trace_chain(slots, slot, NO_SLOT, chain)
    for index in reversed(range(count)):
        _release_chunks(slots, packed_at(slots, chain[index])[0])
        release_slot(slots, chain[index])


cdef inline size_t join_chunks(const Slots* slots, Packed packed, char* out) noexcept nogil:
    """Write the stored bytes, and at most a frame's. Returns how many there should be."""
    cdef const Slots* chunks = slots.chunks
    cdef uint32_t chunk = packed.first_chunk, mapped = chunks.mapped
    cdef size_t done = 0, size = min(<size_t>size_of(packed), slots.most_bytes)
    while done < size and chunk < mapped:
        memcpy(out + done, slot_at(chunks, chunk), min(size - done, chunks.slot_bytes))
        done += chunks.slot_bytes
        if done < size:
            chunk = link_at(chunks, chunk)
    return size


cdef inline void unpack_frame(const Slots* slots, uint32_t slot, char* out, char* scratch,
                              uint32_t known_slot, const char* known) noexcept nogil:
    """`known` is the frame of `known_slot`, which may be NO_SLOT, and may lie at `out`."""
    cdef uint32_t[OLDEST_AGE + 1] chain
    cdef uint32_t index, count = trace_chain(slots, slot, known_slot, chain)
    cdef size_t size = slots.frame_bytes
    cdef Packed packed
    for index in reversed(range(count)):
        packed = packed_at(slots, chain[index])[0]
        if chain[index] == known_slot:
            if known != out:
                memcpy(out, known, size)
        elif packed.form == size:
            join_chunks(slots, packed, out)
        else:
            decode(out, size, scratch, join_chunks(slots, packed, scratch), age_of(packed))
