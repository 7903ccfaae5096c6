# The last stage of a read starts here, under the lock: it lists the frames that a Gather will copy.

from libc.stdint cimport uint32_t

from ..store.prefetch cimport CACHED_SAMPLES, drops_prefetches, needs_both, prefetch, touch
from ..store.ring cimport Ring, row_at, states_of
from ..store.slots cimport Slots
from ..store.states cimport trace_state

ctypedef uint32_t* Indexes  # slots; each observation field has such a list

cdef enum:
    STATE, NEXT_STATE
    EVERY_STATE  # of a window: its first row's state, and then each row's next state

cdef enum:
    TOUCHED_BYTES = 4096
    TWO_LINES = 68  # a frame of floats that is no longer lies in the lines of its two ends
    WARMED_BYTES = 128  # of each frame; the gather prefetches longer ones as it goes


cdef inline void _warm_frame(const char* frame, size_t last) noexcept nogil:
    prefetch(frame)
    prefetch(frame + last // 2)
    prefetch(frame + last)


cdef inline void _touch_frames(const char* base, size_t size, const uint32_t* frames,
                               const uint32_t* next_frames, size_t count) noexcept nogil:
    cdef size_t index
    for index in range(count):
        touch(base + frames[index] * size)
        touch(base + frames[index] * size + size - 1)
        touch(base + next_frames[index] * size)
        touch(base + next_frames[index] * size + size - 1)


cdef inline void _warm(const Ring* ring, const Indexes* frames, const Indexes* next_frames,
                       size_t count) noexcept nogil:
    """Start loading the listed frames. The tighter this loop, the more page walks overlap."""
    cdef const char* base
    cdef size_t index, size, last, warmed
    cdef bint touches
    cdef int field
    for field in range(ring.obs_count):
        base, size = ring.frames[field].contents, ring.frames[field].slot_bytes
        last = min(max(size, <size_t>1), <size_t>WARMED_BYTES) - 1
        # The gather streams long frames by itself, and the disk must not be awaited in the lock.
        touches = drops_prefetches() and 0 < size <= TOUCHED_BYTES and not ring.backing.on_disk
        warmed = count * ring.frames[field].depth
        if touches and size <= TWO_LINES and not needs_both():
            warmed = 0
        for index in range(warmed):
            _warm_frame(base + frames[field][index] * size, last)
            _warm_frame(base + next_frames[field][index] * size, last)
        if touches:
            _touch_frames(base, size, frames[field], next_frames[field],
                          count * ring.frames[field].depth)


cdef inline void list_ends(const Ring* shared, const uint32_t* firsts, const uint32_t* lasts,
                           const Indexes* frames, const Indexes* next_frames,
                           size_t count) noexcept nogil:
    """The states of the first rows, and the next states of the last."""
    cdef Ring ring = shared[0]  # no write can alias the local copies
    cdef Slots slots
    cdef uint32_t* out
    cdef uint32_t* next_out
    cdef size_t index
    cdef int field
    for field in range(ring.obs_count):
        slots, out, next_out = ring.frames[field], frames[field], next_frames[field]
        for index in range(count):
            trace_state(&slots, states_of(row_at(&ring, firsts[index]), field)[STATE],
                        out + index * slots.depth)
            trace_state(&slots, states_of(row_at(&ring, lasts[index]), field)[NEXT_STATE],
                        next_out + index * slots.depth)
    if count <= CACHED_SAMPLES:
        _warm(shared, frames, next_frames, count)


cdef inline void list_states(const Ring* shared, const uint32_t* positions, int which,
                             const Indexes* frames, size_t count, size_t length) noexcept nogil:
    """Of `count` windows of `length` rows, for the fields whose lists are not NULL."""
    cdef Ring ring = shared[0]
    cdef Slots slots
    cdef uint32_t* out
    cdef uint32_t state
    cdef size_t window, index, last
    cdef int field
    for field in range(ring.obs_count):
        slots, out = ring.frames[field], frames[field]
        last = min(max(slots.slot_bytes, <size_t>1), <size_t>WARMED_BYTES) - 1
        for window in range(count if out != NULL else 0):
            if which == EVERY_STATE:
                state = states_of(row_at(&ring, positions[window * length]), field)[STATE]
                trace_state(&slots, state, out)
                out += slots.depth
            for index in range(window * length, (window + 1) * length):
                state = states_of(row_at(&ring, positions[index]), field)[which != STATE]
                trace_state(&slots, state, out)
                out += slots.depth
                _warm_frame(slots.contents + state * slots.slot_bytes, last)
