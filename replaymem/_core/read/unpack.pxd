# Decompresses states for the gather, a shared frame only once. It needs no lock.

from libc.stdint cimport uint32_t
from libc.string cimport memcmp

from ..store.packed cimport Packed, chunks_for, packed_at, unpack_frame
from ..store.prefetch cimport prefetch, prefetch_span
from ..store.region cimport request_pages
from ..store.slots cimport Slots, slot_at


# The last state that one thread decompressed, so that the next may reuse its frames.
cdef struct Stack:
    const Slots* slots
    char* frames  # `depth` of them in a circle, and one of scratch
    uint32_t* places  # where in the circle each of the state's frames lies, oldest first
    const uint32_t* state  # their slots, or NULL


cdef inline size_t stack_bytes(const Slots* slots) noexcept nogil:
    return (slots.depth * sizeof(uint32_t) + (slots.depth + 1) * slots.frame_bytes + 127) // 64 * 64


cdef inline Stack open_stack(const Slots* slots, char* memory) noexcept nogil:
    return Stack(slots, memory + (slots.depth * sizeof(uint32_t) + 63) // 64 * 64,
                 <uint32_t*>memory, NULL)


cdef inline void load_state(Stack* stack, const uint32_t* state) noexcept nogil:
    cdef size_t depth = stack.slots.depth, size = stack.slots.frame_bytes
    if stack.state != NULL and memcmp(stack.state, state, depth * sizeof(uint32_t)) == 0:
        return
    cdef bint shifted = stack.state != NULL and memcmp(
        stack.state + 1, state, (depth - 1) * sizeof(uint32_t)) == 0
    cdef size_t index, oldest = stack.places[0] + 1 if shifted else 0
    for index in range(depth):
        stack.places[index] = (oldest + index) % depth
        if not shifted or index == depth - 1:
            unpack_frame(stack.slots, state[index], stack.frames + stack.places[index] * size,
                         stack.frames + depth * size)
    stack.state = state


cdef inline void warm_chunks(const Slots* slots, uint32_t slot, bint from_disk) noexcept nogil:
    """Start loading a frame's chunks, on the good guess that they lie together."""
    cdef const Slots* chunks = slots.chunks
    cdef Packed packed = packed_at(slots, slot)[0]
    if packed.first_chunk >= chunks.mapped:
        return
    cdef size_t size = chunks.slot_bytes * min(
        chunks_for(slots, min(<size_t>packed.size, slots.frame_bytes)),
        <size_t>(chunks.mapped - packed.first_chunk))
    if from_disk:
        request_pages(slot_at(chunks, packed.first_chunk), size)
    else:
        prefetch(chunks.links + packed.first_chunk)
        prefetch_span(slot_at(chunks, packed.first_chunk), min(size, <size_t>1024))
