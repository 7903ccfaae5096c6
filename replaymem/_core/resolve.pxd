# Works out what a batch holds: its scalars, and the frames to gather. Each function is an
# engine Operation for `Engine.read`, and returns the oldest id used or a refusal.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from .draw cimport Stream
from .ring cimport MAX_FIELDS, Ring
from .select cimport Windows

ctypedef uint32_t* Indexes

cdef struct Scalars:
    float* reward
    uint8_t* terminated
    uint8_t* truncated
    float* weight
    int64_t* ids

cdef struct TransitionRequest:
    size_t count, n_step
    double gamma, beta
    Stream* stream
    const int64_t* wanted  # the ids to take, or NULL to draw
    int64_t refused_id
    Scalars out
    float* discount
    uint32_t* first  # from here on scratch, `count` entries each
    uint32_t* last
    uint32_t* active  # the windows still being walked, and where each has got to
    uint32_t* reached
    double* sums
    Indexes[MAX_FIELDS] frames, next_frames  # by key, `count` states each

cdef struct SequenceRequest:
    Windows windows
    double beta
    Stream* stream
    Scalars out
    uint8_t* mask
    Indexes[MAX_FIELDS] frames  # by key, `length + 1` states a window

cdef int64_t resolve_transitions(Ring* ring, void* request) noexcept nogil
cdef int64_t resolve_sequences(Ring* ring, void* request) noexcept nogil
