# Decompresses states for the gather, a shared frame only once. It needs no lock.

from libc.stdint cimport uint32_t
from libc.string cimport memcmp

from ..store.codec cimport OLDEST_AGE, decoding_bytes, padded
from ..store.packed cimport Packed, packed_at, span_of, trace_chain, unpack_frame
from ..store.region cimport request_pages
from ..store.slots cimport NO_SLOT, Slots, slot_at


# The last state that one thread decompressed, so that the next may start from its frames.
cdef struct Stack:
    const Slots* slots
    char* frames  # `depth` of them in a circle
    char* scratch
    uint32_t* places  # where in the circle each of the state's frames lies, oldest first
    const uint32_t* state  # their slots, or NULL


cdef inline size_t stack_bytes(const Slots* slots) noexcept nogil:
    return (padded(slots.depth * sizeof(uint32_t)) + padded(slots.depth * slots.frame_bytes)
            + decoding_bytes(slots.frame_bytes))


cdef inline Stack open_stack(const Slots* slots, char* memory) noexcept nogil:
    cdef char* frames = memory + padded(slots.depth * sizeof(uint32_t))
    return Stack(slots, frames, frames + padded(slots.depth * slots.frame_bytes),
                 <uint32_t*>memory, NULL)


cdef inline void load_state(Stack* stack, const uint32_t* state) noexcept nogil:
    cdef size_t index, oldest = 0, depth = stack.slots.depth, size = stack.slots.frame_bytes
    cdef uint32_t known_slot = NO_SLOT
    cdef char* known = NULL
    cdef char* out
    cdef bint shifted = False
    if stack.state != NULL:
        if memcmp(stack.state, state, depth * sizeof(uint32_t)) == 0:
            return
        known_slot, known = stack.state[depth - 1], stack.frames + stack.places[depth - 1] * size
        shifted = memcmp(stack.state + 1, state, (depth - 1) * sizeof(uint32_t)) == 0
        oldest = stack.places[0] + 1 if shifted else 0
    for index in range(depth):
        stack.places[index] = (oldest + index) % depth
        if not shifted or index == depth - 1:
            out = stack.frames + stack.places[index] * size
            unpack_frame(stack.slots, state[index], out, stack.scratch, known_slot, known)
            known_slot, known = state[index], out
    stack.state = state


cdef inline void request_chunks(const Slots* slots, uint32_t slot, uint32_t known) noexcept nogil:
    """Ask the disk for all that a frame needs, if that of slot `known` has been asked for."""
    cdef uint32_t[OLDEST_AGE + 1] chain
    cdef uint32_t index
    cdef Packed packed
    for index in range(trace_chain(slots, slot, known, chain)):
        packed = packed_at(slots, chain[index])[0]
        if chain[index] != known and span_of(slots, packed):
            request_pages(slot_at(slots.chunks, packed.first_chunk), span_of(slots, packed))
