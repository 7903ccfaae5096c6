# Chooses how a frame is stored: whole, as an LZ4 block, or as a delta from the frame before it.
#
# The first two are key frames. A frame's age is how many deltas lead from a key frame to it.

from libc.stdint cimport uint32_t
from libc.string cimport memcpy


cdef extern from "delta.h" nogil:
    enum:
        SLACK "RM_CODEC_SLACK"
        RM_TABLE_BYTES
    size_t rm_lz4_encode(char* block, size_t room, const char* frame, size_t size, void* table)
    bint rm_lz4_decode(char* frame, size_t size, const char* block, size_t count)
    size_t rm_delta_scratch_bytes(size_t size)
    size_t rm_delta_encode(char* delta, size_t room, const char* frame, const char* base,
                           size_t size, char* scratch)
    bint rm_delta_apply(char* frame, size_t size, const char* delta, size_t count, char* scratch)

cdef enum:
    OLDEST_AGE = 15
    DELTA_SIZE_BITS = 26
    CHAIN_COST = 4  # a chain's deltas may take about so many key frames' bytes, to bound a read
    PROBES = 256

cdef struct Coded:
    const char* bytes
    uint32_t size, age  # a key frame of the frame's own size is whole


cdef inline size_t padded(size_t size) noexcept nogil:
    """The room that a frame, or its stored bytes, must have."""
    return (size + SLACK + 63) // 64 * 64


cdef inline size_t decoding_bytes(size_t size) noexcept nogil:
    """Scratch: the stored bytes come first."""
    return padded(size) + padded(rm_delta_scratch_bytes(size))


cdef inline size_t encoding_bytes(size_t size) noexcept nogil:
    return padded(size) + RM_TABLE_BYTES + decoding_bytes(size)


cdef inline bint _looks_related(const char* frame, const char* base, size_t size) noexcept nogil:
    """Spares noise the search for a delta."""
    cdef size_t probe, same = 0, step = size // PROBES
    for probe in range(<size_t>PROBES):
        same += frame[probe * step] == base[probe * step]
    return same > PROBES // 16


cdef inline Coded encode_key(const char* frame, size_t size, char* scratch) noexcept nogil:
    cdef size_t packed = rm_lz4_encode(scratch, size, frame, size, scratch + padded(size))
    return Coded(scratch, packed, 0) if packed else Coded(frame, size, 0)


cdef inline Coded encode(const char* frame, size_t size, const char* base, uint32_t base_age,
                         size_t chunk_bytes, char* scratch) noexcept nogil:
    """`base` is the frame before, or NULL. It takes no more chunks than a key frame would."""
    cdef char* room = scratch + padded(size) + RM_TABLE_BYTES
    cdef Coded key, delta = Coded(room, 0, base_age + 1)
    if base != NULL and base_age < OLDEST_AGE and _looks_related(frame, base, size):
        delta.size = rm_delta_encode(room, min(size, <size_t>1 << DELTA_SIZE_BITS), frame, base,
                                     size, room + padded(size))
    if 0 < delta.size <= chunk_bytes:
        return delta
    key = encode_key(frame, size, scratch)
    cdef bint is_quick = <size_t>delta.size * delta.age <= <size_t>key.size * CHAIN_COST
    return delta if 0 < delta.size < key.size and is_quick else key


cdef inline bint decode(char* frame, size_t size, char* scratch, size_t count,
                        bint is_delta) noexcept nogil:
    """From `count` bytes at the start of `scratch`. For a delta, `frame` holds the one before."""
    if is_delta:
        return rm_delta_apply(frame, size, scratch, count, scratch + padded(size))
    if count != size:
        return rm_lz4_decode(frame, size, scratch, count)
    memcpy(frame, scratch, size)
    return True
