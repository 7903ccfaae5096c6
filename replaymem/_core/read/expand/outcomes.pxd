from libc.stdint cimport uint8_t


# The arrays of a batch that are worked out as its steps are found, and not gathered afterwards.
cdef struct Outcomes:
    float* reward
    uint8_t* terminated
    uint8_t* truncated
