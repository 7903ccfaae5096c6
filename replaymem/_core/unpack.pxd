from libc.stdint cimport uint32_t

from .slots cimport Slots


# The last state that one thread decompressed, so that the next may reuse its frames.
cdef struct Stack:
    const Slots* slots
    char* frames  # `depth` of them in a circle, and one of scratch
    uint32_t* places  # where in the circle each of the state's frames lies, oldest first
    const uint32_t* state  # their slots, or NULL

cdef size_t stack_bytes(const Slots* slots) noexcept nogil
cdef Stack open_stack(const Slots* slots, char* memory) noexcept nogil
cdef void load_state(Stack* stack, const uint32_t* state) noexcept nogil
cdef void warm_chunks(const Slots* slots, uint32_t slot, bint from_disk) noexcept nogil
