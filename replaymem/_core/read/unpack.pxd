# Decompresses states for the gather, a shared frame only once. It needs no lock.

from libc.stdint cimport uint32_t
from libc.string cimport memcmp, memcpy

from ..store.codec cimport OLDEST_AGE, decoding_bytes, padded
from ..store.packed cimport Packed, packed_at, span_of, trace_chain, unpack_frame
from ..store.region cimport request_pages
from ..store.slots cimport NO_SLOT, Slots, slot_at


# What one thread decompresses with. The next state may start from the frames of its last.
cdef struct Unpacker:
    const Slots* slots
    uint32_t* in_order  # 0 to `depth` - 1
    (char*)[2] stages  # for states that the batch wants in another form
    char* scratch
    const uint32_t* last_state  # its slots, or NULL
    const char* last_frames


cdef inline size_t unpacker_bytes(const Slots* slots) noexcept nogil:
    return (padded(slots.depth * sizeof(uint32_t)) + 2 * padded(slots.depth * slots.frame_bytes)
            + decoding_bytes(slots.frame_bytes))


cdef inline void open_unpacker(Unpacker* self, const Slots* slots, char* memory) noexcept nogil:
    cdef size_t index, stage = padded(slots.depth * slots.frame_bytes)
    self.slots, self.in_order = slots, <uint32_t*>memory
    self.last_state, self.last_frames = NULL, NULL
    self.stages[0] = memory + padded(slots.depth * sizeof(uint32_t))
    self.stages[1], self.scratch = self.stages[0] + stage, self.stages[0] + 2 * stage
    for index in range(slots.depth):
        self.in_order[index] = index


cdef inline char* free_stage(const Unpacker* self) noexcept nogil:
    return self.stages[self.last_frames == self.stages[0]]


cdef inline void unpack_state(Unpacker* self, const uint32_t* state, char* out) noexcept nogil:
    """The codec works in words, so unless a frame is a whole number of them, `out` is a stage."""
    cdef size_t index, shift, shared = 0, depth = self.slots.depth, size = self.slots.frame_bytes
    cdef uint32_t known_slot = NO_SLOT
    cdef const char* known = out
    if self.last_state != NULL:
        known_slot, known = self.last_state[depth - 1], self.last_frames + (depth - 1) * size
        for shift in range(depth):
            if self.last_state[shift] == state[0] and memcmp(
                    self.last_state + shift, state, (depth - shift) * sizeof(uint32_t)) == 0:
                shared = depth - shift
                memcpy(out, self.last_frames + shift * size, shared * size)
                break
    for index in range(shared, depth):
        unpack_frame(self.slots, state[index], out + index * size, self.scratch, known_slot, known)
        known_slot, known = state[index], out + index * size
    self.last_state, self.last_frames = state, out


cdef inline void request_chunks(const Slots* slots, uint32_t slot, uint32_t known) noexcept nogil:
    """Ask the disk for all that a frame needs, if that of slot `known` has been asked for."""
    cdef uint32_t[OLDEST_AGE + 1] chain
    cdef uint32_t index
    cdef Packed packed
    for index in range(trace_chain(slots, slot, known, chain)):
        packed = packed_at(slots, chain[index])[0]
        if chain[index] != known and span_of(slots, packed):
            request_pages(slot_at(slots.chunks, packed.first_chunk), span_of(slots, packed))
