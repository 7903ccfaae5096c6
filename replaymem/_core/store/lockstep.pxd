# What `usual_step` does, for a run of neighbouring environments that keep in step.
#
# Each pass over the run is a loop tight enough to stay in registers. The rows that the run replaces
# are all evicted before any of its steps is live. Needs the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from .append cimport give_mass
from .bounds cimport bounded
from .episodes cimport Episode, Place
from .lock cimport rm_order_stores
from .prefetch cimport prefetch
from .ring cimport (
    LINK_SHIFT,
    TERMINATED,
    TRUNCATED,
    Header,
    NewSteps,
    Ring,
    Row,
    Span,
    head_position,
    link_of,
    row_at,
    row_count,
    rows_between,
    states_of,
)
from .slots cimport Slots, take_slot
from .tracks cimport Track, pop_row, push_row
from .tree cimport has_leaves
from .usual_step cimport prefetch_frame


cdef extern from "scatter.h" nogil:
    void rm_scatter(char* base, size_t stride, const uint32_t* slots, const char* values,
                    size_t size, size_t count) noexcept
    size_t rm_count_equal(const char* base, const uint32_t* slots, const char* values, size_t size,
                          size_t count) noexcept

cdef enum:
    RUN_STEPS = 24  # what the next run needs is loaded meanwhile, and more would swamp the cache

cdef struct Run:
    size_t first, count  # environments
    uint32_t position, earlier  # of its first row, and of the row before that in its episode
    uint32_t link
    bint evicts
    uint32_t[RUN_STEPS] positions, states, next_states


cdef inline void _find_run(const Ring* ring, Run* run) noexcept nogil:
    """Cut it at the first environment that is out of step, or whose row would evict an end."""
    cdef size_t index = 0, count = run.count, stride = ring.stride
    cdef const char* before = <char*>row_at(ring, run.earlier)
    cdef const char* row = <char*>row_at(ring, run.position)
    cdef const Track* tracks = ring.index.tracks + run.first + 1
    cdef int64_t first_open = tracks.open
    cdef uint32_t position = run.position
    cdef bint evicts = run.evicts
    while index < count and tracks[index].open == first_open + <int64_t>index:
        run.positions[index] = bounded(position + index, ring.capacity)
        run.states[index] = bounded(states_of(<Row*>before, 0)[1], ring.frames.mapped)
        if evicts:
            if link_of(<Row*>row) == 0:
                break
            run.next_states[index] = bounded(states_of(<Row*>row, 0)[0], ring.frames.mapped)
        before, row, index = before + stride, row + stride, index + 1
    run.count = index


cdef inline void _take_slots(Ring* ring, Run* run) noexcept nogil:
    """Make `next_states` the run's own."""
    cdef const Place* places = ring.index.places + run.position
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef Track* tracks = ring.index.tracks
    cdef Slots* nodes = ring.index.nodes
    cdef Episode* episode
    cdef size_t index
    if not run.evicts:
        for index in range(run.count):
            run.next_states[index] = take_slot(ring.frames)
        return
    ring.header.tail += run.count
    rm_order_stores()
    for index in range(run.count):
        episode = episodes + bounded(places[index].episode, ring.index.episodes.mapped)
        episode.live -= 1
        pop_row(nodes, tracks + bounded(episode.track, ring.index.track_count))


cdef inline void _copy_values(Ring* ring, const Run* run, const NewSteps* steps) noexcept nogil:
    cdef size_t size = ring.frames.frame_bytes
    cdef const Span* column
    cdef size_t index
    rm_scatter(ring.frames.contents, size, run.next_states, steps.next_states[0] + run.first * size,
               size, run.count)
    for index in range(<size_t>ring.column_count):
        column = ring.columns + index
        rm_scatter(ring.rows + column.offset, ring.stride, run.positions,
                   steps.columns[index] + run.first * column.size, column.size, run.count)


cdef inline void _make_live(Ring* ring, const Run* run, const NewSteps* steps,
                            const uint8_t* terminated, const uint8_t* truncated) noexcept nogil:
    # Any store could change what a pointer leads to, so the loop works on copies.
    cdef Header* header = ring.header
    cdef Slots* nodes = ring.index.nodes
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef Place* places = ring.index.places + run.position
    cdef const Place* earlier = ring.index.places + run.earlier
    cdef Track* track = ring.index.tracks + run.first + 1
    cdef char* before = <char*>row_at(ring, run.earlier)
    cdef char* row = <char*>row_at(ring, run.position)
    cdef size_t index, stride = ring.stride
    cdef uint32_t number, flags, link_bits = run.link << LINK_SHIFT
    cdef int64_t head = header.head
    cdef const float* rewards = steps.rewards + run.first
    cdef bint looks_ahead = run.evicts and run.position + 3 * RUN_STEPS <= ring.capacity
    cdef bint has_masses = has_leaves(&ring.tree)
    cdef Episode* episode
    for index in range(run.count):
        if looks_ahead:
            prefetch(row + 2 * RUN_STEPS * stride)
            prefetch(before + RUN_STEPS * stride)
            prefetch(places + index + 2 * RUN_STEPS)
            prefetch_frame(ring.frames, <Row*>(row + RUN_STEPS * stride))
        number = bounded(earlier[index].episode, ring.index.episodes.mapped)
        episode = episodes + number
        (<Row*>before).bits |= link_bits
        places[index] = Place(number, <uint32_t>episode.length)
        episode.length += 1
        episode.live += 1
        push_row(nodes, track, run.positions[index])
        flags = (TERMINATED if terminated[index] else 0) | (TRUNCATED if truncated[index] else 0)
        (<Row*>row)[0] = Row(flags, rewards[index])
        states_of(<Row*>row, 0)[0] = run.states[index]
        states_of(<Row*>row, 0)[1] = run.next_states[index]
        if has_masses:  # no sooner, since a repair looks for stray mass only just past the head
            give_mass(ring, run.positions[index], steps, run.first + index)
        rm_order_stores()
        header.head = head = head + 1
        rm_order_stores()
        track.open = 0 if flags else head
        before, row, track = before + stride, row + stride, track + 1


cdef inline size_t append_run(Ring* ring, const NewSteps* steps, const uint8_t* terminated,
                              const uint8_t* truncated, size_t first) noexcept nogil:
    """Step i is of environment i. Returns how many it took from `first` on, which may be none."""
    cdef int64_t previous = ring.index.tracks[first + 1].open - 1
    cdef size_t size = ring.frames.frame_bytes, capacity = ring.capacity, rows = row_count(ring)
    cdef Run run
    if previous <= ring.header.tail:
        return 0
    run.first, run.link, run.evicts = first, ring.header.head - previous, rows == capacity
    run.position = head_position(ring)
    run.earlier = rows_between(ring, run.link, run.position)
    # It may neither wrap, nor fill the ring midway, nor evict a row that it goes on from.
    run.count = min(<size_t>RUN_STEPS, steps.count - first,
                    capacity - max(run.position, run.earlier),
                    capacity - (run.link if run.evicts else rows))
    _find_run(ring, &run)
    run.count = rm_count_equal(ring.frames.contents, run.states, steps.states[0] + first * size,
                               size, run.count)
    _take_slots(ring, &run)
    _copy_values(ring, &run, steps)
    _make_live(ring, &run, steps, terminated + first, truncated + first)
    return run.count
