"""Follows chosen rows to their n-step windows, sequences and frames."""

from libc.stdint cimport int64_t, uint8_t, uint32_t

from .engine cimport REFUSED
from .gather cimport PADDING
from .prefetch cimport drops_prefetches, prefetch, prefetch_span, touch
from .ring cimport (
    Ring,
    Row,
    advance,
    is_terminated,
    is_truncated,
    position_of,
    prefetch_row,
    row_at,
    rows_between,
    states_of,
    touch_rows,
    window_link,
)
from .select cimport draw_rows, draw_windows, weigh
from .slots cimport Slots, slot_at
from .states cimport trace_state

cdef enum:
    STATE, NEXT_STATE

cdef enum:
    TOUCHED_BYTES = 4096
    WARMED_BYTES = 128  # of each frame; the gather prefetches longer ones as it goes


cdef inline void _trace(const Ring* ring, const Row* row, int which, const Indexes* frames,
                        size_t entry) noexcept nogil:
    """List the frames of a row's state or next state."""
    cdef const Slots* slots
    cdef int key
    for key in range(ring.key_count):
        slots = ring.keys + key
        trace_state(slots, states_of(row, key)[which], frames[key] + entry * slots.depth)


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


cdef void _warm(const Ring* ring, const Indexes* frames, const Indexes* next_frames,
                size_t count) noexcept nogil:
    """Start loading the listed frames. The tighter this loop, the more page walks overlap."""
    cdef const char* base
    cdef size_t index, size, last
    cdef int key
    for key in range(ring.key_count):
        base, size = ring.keys[key].contents, ring.keys[key].slot_bytes
        last = min(max(size, <size_t>1), <size_t>WARMED_BYTES) - 1
        for index in range(count * ring.keys[key].depth):
            _warm_frame(base + frames[key][index] * size, last)
            _warm_frame(base + next_frames[key][index] * size, last)
        # The gather streams long frames by itself, and the disk must not be awaited in the lock.
        if drops_prefetches() and 0 < size <= TOUCHED_BYTES and not ring.backing.on_disk:
            _touch_frames(base, size, frames[key], next_frames[key], count * ring.keys[key].depth)


cdef inline void _pad(const Ring* ring, const Indexes* frames, size_t entry) noexcept nogil:
    cdef size_t frame, depth
    cdef int key
    for key in range(ring.key_count):
        depth = ring.keys[key].depth
        for frame in range(depth):
            frames[key][entry * depth + frame] = PADDING


cdef inline int64_t _name_rows(const Ring* ring, const uint32_t* positions, int64_t* ids,
                               size_t count) noexcept nogil:
    """Write the rows' ids, and return the oldest."""
    cdef int64_t tail = ring.header.tail, oldest = ring.header.head
    cdef uint32_t start = position_of(ring, tail)
    cdef size_t index
    cdef int64_t id
    for index in range(count):
        id = tail + rows_between(ring, start, positions[index])
        ids[index] = id
        oldest = min(oldest, id)
    return oldest


cdef int _locate(const Ring* ring, TransitionRequest* request) noexcept nogil:
    cdef int64_t id, tail = ring.header.tail
    cdef uint32_t start = position_of(ring, tail)
    cdef size_t index
    for index in range(request.count):
        id = request.wanted[index]
        if not tail <= id < ring.header.head:
            request.refused_id = id
            return REFUSED
        request.first[index] = advance(ring, start, id - tail)
        prefetch_row(ring, request.first[index])
    touch_rows(ring, request.first, request.count)
    return 0


cdef inline void _finish(const Ring* ring, const Scalars* out, float* discount, size_t index,
                         const Row* last, double reward, double scale) noexcept nogil:
    cdef uint8_t terminated = is_terminated(ring, last)
    out.terminated[index], out.truncated[index] = terminated, is_truncated(last)
    out.reward[index], discount[index] = <float>reward, 0 if terminated else <float>scale


cdef void _trace_ends(const Ring* shared, const TransitionRequest* request) noexcept nogil:
    """List the frames at both ends of each window. No write can alias the local copies."""
    cdef Ring ring = shared[0]
    cdef Slots slots
    cdef const uint32_t* firsts = request.first
    cdef const uint32_t* lasts = request.last
    cdef uint32_t* frames
    cdef uint32_t* next_frames
    cdef size_t index, count = request.count
    cdef int key
    for key in range(ring.key_count):
        slots, frames, next_frames = ring.keys[key], request.frames[key], request.next_frames[key]
        for index in range(count):
            trace_state(&slots, states_of(row_at(&ring, firsts[index]), key)[STATE],
                        frames + index * slots.depth)
            trace_state(&slots, states_of(row_at(&ring, lasts[index]), key)[NEXT_STATE],
                        next_frames + index * slots.depth)


cdef void _walk_windows(const Ring* ring, TransitionRequest* request) noexcept nogil:
    """Advance all windows a step at a time, so that their cache misses overlap."""
    cdef size_t index, entry, going = request.count, still_going, step = 0
    cdef double reward, scale = 1
    cdef const Row* row
    cdef uint32_t link, position
    while going:
        step += 1
        still_going = 0
        for entry in range(going):
            if step == 1:
                index, position = entry, request.first[entry]
                row = row_at(ring, position)
                reward = row.reward
            else:
                index, position = request.active[entry], request.reached[entry]
                row = row_at(ring, position)
                reward = request.sums[entry] + scale * row.reward
            link = window_link(ring, row) if step < request.n_step else 0
            if link:
                position = advance(ring, position, link)
                prefetch(row_at(ring, position))
                request.active[still_going], request.reached[still_going] = index, position
                request.sums[still_going] = reward
                still_going += 1
            else:
                _finish(ring, &request.out, request.discount, index, row, reward,
                        scale * request.gamma)
                request.last[index] = position
        going = still_going
        touch_rows(ring, request.reached, going)
        scale *= request.gamma


cdef void _warm_adjacent(const Ring* ring, const TransitionRequest* request) noexcept nogil:
    """With one lane a window's rows are neighbours, so they can be loaded before it is walked."""
    cdef size_t index, span = min((request.n_step - 1) * ring.stride + 16, <size_t>256)
    cdef uint32_t reach = min(span // ring.stride, <size_t>ring.capacity)
    for index in range(request.count):
        prefetch_span(<const char*>row_at(ring, request.first[index]), span)
    for index in range(request.count if drops_prefetches() else 0):
        touch(row_at(ring, advance(ring, request.first[index], reach // 2)))
        touch(states_of(row_at(ring, advance(ring, request.first[index], reach)), 0) + 1)


cdef inline void _walk_each(const Ring* shared, const TransitionRequest* request,
                            size_t n_step) noexcept nogil:
    """Walk one window after another, for rows that are already on their way."""
    cdef Ring ring = shared[0]
    cdef Scalars out = request.out
    cdef float* discount = request.discount
    cdef const uint32_t* firsts = request.first
    cdef uint32_t* lasts = request.last
    cdef size_t index, step
    cdef double reward, scale, gamma = request.gamma
    cdef const Row* row
    cdef uint32_t position
    for index in range(request.count):
        position = firsts[index]
        row = row_at(&ring, position)
        reward, scale, step = row.reward, gamma, 1
        while step < n_step and window_link(&ring, row):
            position = advance(&ring, position, window_link(&ring, row))
            row = row_at(&ring, position)
            reward += scale * row.reward
            scale *= gamma
            step += 1
        lasts[index] = position
        _finish(&ring, &out, discount, index, row, reward, scale)


cdef int64_t resolve_transitions(Ring* ring, void* pointer) noexcept nogil:
    cdef TransitionRequest* request = <TransitionRequest*>pointer
    cdef int status
    if request.wanted != NULL:
        status = _locate(ring, request)
    else:
        status = draw_rows(ring, request.stream, request.first, request.sums, request.count)
    if status:
        return status
    if request.n_step == 1:
        _walk_each(ring, request, 1)
    elif ring.lane_count <= 1 and ring.stride <= 128:
        _warm_adjacent(ring, request)
        _walk_each(ring, request, request.n_step)
    else:
        _walk_windows(ring, request)
    _trace_ends(ring, request)
    _warm(ring, request.frames, request.next_frames, request.count)
    weigh(ring, request.first, request.beta, request.out.weight, request.count)
    return _name_rows(ring, request.first, request.out.ids, request.count)


cdef int64_t resolve_sequences(Ring* ring, void* pointer) noexcept nogil:
    cdef SequenceRequest* request = <SequenceRequest*>pointer
    cdef int status = draw_windows(ring, request.stream, &request.windows)
    if status:
        return status
    cdef size_t window, step, entry, length = request.windows.length
    cdef const Row* row
    for window in range(request.windows.count):
        row = row_at(ring, request.windows.starts[window])
        _trace(ring, row, STATE, request.frames, window * (length + 1))
        for step in range(length):
            entry = window * length + step
            request.mask[entry] = request.windows.positions[entry] != PADDING
            if request.windows.positions[entry] != PADDING:
                row = row_at(ring, request.windows.positions[entry])
                request.out.reward[entry] = row.reward
                request.out.terminated[entry] = is_terminated(ring, row)
                request.out.truncated[entry] = is_truncated(row)
                _trace(ring, row, NEXT_STATE, request.frames, entry + window + 1)
                prefetch(slot_at(ring.keys, states_of(row, 0)[NEXT_STATE]))
            else:
                request.out.reward[entry] = 0
                request.out.terminated[entry] = request.out.truncated[entry] = False
                _pad(ring, request.frames, entry + window + 1)
    weigh(ring, request.windows.starts, request.beta, request.out.weight, request.windows.count)
    return _name_rows(ring, request.windows.starts, request.out.ids, request.windows.count)
