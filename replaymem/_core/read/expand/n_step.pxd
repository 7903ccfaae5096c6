# Follows each anchor for up to n steps of its episode, and sums the discounted rewards.

from libc.stdint cimport int32_t, uint8_t, uint32_t

from ...store.prefetch cimport drops_prefetches, prefetch, prefetch_span, touch
from ...store.ring cimport (
    Ring,
    Row,
    advance,
    is_terminated,
    is_truncated,
    row_at,
    states_of,
    touch_rows,
    window_link,
)


# What a window comes to. It is written by the walk, which has each row at hand.
cdef struct Outcomes:
    float* reward
    float* discount
    uint8_t* terminated
    uint8_t* truncated

cdef struct NStep:
    size_t count, n_step
    double gamma
    uint32_t* first  # the anchors
    uint32_t* last  # written: the position of each window's last row
    Outcomes out
    int32_t* steps
    uint32_t* active  # scratch: the windows still being walked, where each has got to, and its sum
    uint32_t* reached
    double* sums


cdef inline void _finish(const Ring* ring, const Outcomes* out, size_t index, const Row* last,
                         double reward, double scale) noexcept nogil:
    cdef uint8_t terminated = is_terminated(ring, last)
    out.terminated[index], out.truncated[index] = terminated, is_truncated(last)
    out.reward[index], out.discount[index] = <float>reward, 0 if terminated else <float>scale


cdef inline void _walk_together(const Ring* ring, NStep* windows) noexcept nogil:
    """Advance all windows a step at a time, so that their cache misses overlap."""
    cdef size_t index, entry, going = windows.count, still_going, step = 0
    cdef double reward, scale = 1
    cdef const Row* row
    cdef uint32_t link, position
    while going:
        step += 1
        still_going = 0
        for entry in range(going):
            if step == 1:
                index, position = entry, windows.first[entry]
                row = row_at(ring, position)
                reward = row.reward
            else:
                index, position = windows.active[entry], windows.reached[entry]
                row = row_at(ring, position)
                reward = windows.sums[entry] + scale * row.reward
            link = window_link(ring, row) if step < windows.n_step else 0
            if link:
                position = advance(ring, position, link)
                prefetch(row_at(ring, position))
                windows.active[still_going], windows.reached[still_going] = index, position
                windows.sums[still_going] = reward
                still_going += 1
            else:
                _finish(ring, &windows.out, index, row, reward, scale * windows.gamma)
                windows.last[index], windows.steps[index] = position, step
        going = still_going
        touch_rows(ring, windows.reached, going)
        scale *= windows.gamma


cdef inline void _warm_adjacent(const Ring* ring, const NStep* windows) noexcept nogil:
    """With one environment a window's rows are neighbours, and can be loaded ahead."""
    cdef size_t index, span = min((windows.n_step - 1) * ring.stride + 16, <size_t>256)
    cdef uint32_t reach = min(span // ring.stride, <size_t>ring.capacity)
    for index in range(windows.count):
        prefetch_span(<const char*>row_at(ring, windows.first[index]), span)
    for index in range(windows.count if drops_prefetches() else 0):
        touch(row_at(ring, advance(ring, windows.first[index], reach // 2)))
        touch(states_of(row_at(ring, advance(ring, windows.first[index], reach)), 0) + 1)


cdef inline void _walk_each(const Ring* shared, const NStep* windows) noexcept nogil:
    """Walk one window after another, for rows that are already on their way."""
    cdef Ring ring = shared[0]
    cdef Outcomes out = windows.out
    cdef const uint32_t* firsts = windows.first
    cdef uint32_t* lasts = windows.last
    cdef int32_t* steps = windows.steps
    cdef size_t index, step, n_step = windows.n_step
    cdef double reward, scale, gamma = windows.gamma
    cdef const Row* row
    cdef uint32_t position
    for index in range(windows.count):
        position = firsts[index]
        row = row_at(&ring, position)
        reward, scale, step = row.reward, gamma, 1
        while step < n_step and window_link(&ring, row):
            position = advance(&ring, position, window_link(&ring, row))
            row = row_at(&ring, position)
            reward += scale * row.reward
            scale *= gamma
            step += 1
        lasts[index], steps[index] = position, step
        _finish(&ring, &out, index, row, reward, scale)


cdef inline void _stay(const Ring* shared, const NStep* request) noexcept nogil:
    """Windows of one step, which need no walk."""
    cdef Ring ring = shared[0]  # no write can alias the local copies
    cdef NStep windows = request[0]
    cdef const Row* row
    cdef size_t index
    for index in range(windows.count):
        windows.last[index], windows.steps[index] = windows.first[index], 1
    for index in range(windows.count):
        row = row_at(&ring, windows.first[index])
        _finish(&ring, &windows.out, index, row, row.reward, windows.gamma)


cdef inline void expand_n_step(const Ring* ring, NStep* windows) noexcept nogil:
    if windows.n_step == 1:
        _stay(ring, windows)
    elif ring.env_count <= 1 and ring.stride <= 128:
        _warm_adjacent(ring, windows)
        _walk_each(ring, windows)
    else:
        _walk_together(ring, windows)
