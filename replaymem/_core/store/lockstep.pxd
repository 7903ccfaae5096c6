# Appends a step for each of a run of neighbouring environments that keep in step, wherever their
# episodes begin and end. It serves one plain observation field, as `usual_step` does.
#
# Each pass over the run is a loop tight enough to stay in registers. It notes the few steps that
# need more as bits, which are seen to afterwards. The rows that the run replaces are all evicted
# before any of its steps is live. Needs the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from .append cimport give_priority
from .bounds cimport bounded
from .episodes cimport SILENT_RESET, Episode, Place, episode_at, start_episode
from .lock cimport rm_order_stores
from .prefetch cimport prefetch, prefetch_span
from .ring cimport (
    LINK_SHIFT,
    TERMINATED,
    TRUNCATED,
    Header,
    NewSteps,
    Ring,
    Row,
    Span,
    count_episode,
    head_position,
    link_of,
    row_at,
    row_count,
    rows_between,
    states_of,
)
from .slots cimport Slots, release_slot, slot_at, take_slot
from .tracks cimport Track, pop_row, push_row
from .tree cimport has_leaves


cdef extern from "scatter.h" nogil:
    void rm_scatter(char* base, size_t stride, const uint32_t* slots, const char* values,
                    size_t size, size_t count) noexcept
    uint32_t rm_differ(char* base, const uint32_t* slots, const char* values, size_t size,
                       size_t count) noexcept
    int lowest_bit "__builtin_ctz"(uint32_t bits) noexcept

cdef enum:
    RUN_STEPS = 32  # at most, since each has a bit
    FEWEST_STEPS = 2
    RUN_BYTES = 512  # of frames; in longer runs, loading them overlaps less with the other work
    AHEAD = 16  # rows; what is evicted there is loaded now, and those rows twice as early
    LOADED_BYTES = 256  # of a frame; the processor foresees the rest

cdef struct Run:
    size_t first, count  # environments
    uint32_t position, earlier  # of its first row, and of that environment's row before it
    uint32_t link
    uint32_t closed  # a bit for each environment that has no open episode
    uint32_t[RUN_STEPS] links, episodes, states, next_states


cdef inline void _find_run(const Ring* ring, Run* run) noexcept nogil:
    """Cut it at the first environment that is out of step. Take the others' episodes to go on."""
    cdef size_t index, stride = ring.stride
    cdef int64_t tail = ring.header.tail, first_open = ring.header.head + 1 - run.link
    cdef const Track* tracks = ring.index.tracks + run.first + 1
    cdef const Place* places = ring.index.places + run.earlier
    cdef const char* before = <char*>row_at(ring, run.earlier)
    cdef uint32_t closed = 0, link_bits = run.link << LINK_SHIFT
    for index in range(run.count):
        if tracks[index].open != first_open + <int64_t>index:
            if tracks[index].open > tail:
                run.count = index
                break
            closed |= <uint32_t>1 << index
        run.links[index], run.episodes[index] = link_bits, places[index].episode
        run.states[index] = bounded(states_of(<Row*>before, 0)[1], ring.frames.mapped)
        before += stride
    run.closed = closed


cdef inline void _prefetch_slot(const Slots* slots, uint32_t slot) noexcept nogil:
    prefetch(slots.links + slot)
    prefetch_span(slots.contents + slot * slots.slot_bytes,
                  min(slots.slot_bytes, <size_t>LOADED_BYTES))


cdef inline void _prefetch_evictions(const Ring* ring, const Run* run) noexcept nogil:
    cdef const char* row = <char*>row_at(ring, run.position + AHEAD)
    cdef const Place* places = ring.index.places + run.position + AHEAD
    cdef const Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef const char* frames = ring.frames.contents
    cdef size_t index, stride = ring.stride, size = ring.frames.frame_bytes
    for index in range(run.count):
        prefetch(row + AHEAD * stride)
        prefetch(places + index + AHEAD)
        prefetch(episodes + places[index].episode)
        prefetch_span(frames + states_of(<Row*>row, 0)[0] * size, min(size, <size_t>LOADED_BYTES))
        row += stride


cdef inline void _evict_run(Ring* ring, Run* run) noexcept nogil:
    """The slots of the evicted rows' states become the run's `next_states`."""
    cdef const Place* places = ring.index.places + run.position
    cdef const char* row = <char*>row_at(ring, run.position)
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef Track* tracks = ring.index.tracks
    cdef Slots* nodes = ring.index.nodes
    cdef size_t index, count = run.count, stride = ring.stride
    cdef uint32_t final, ends = 0
    cdef uint32_t[RUN_STEPS] owners
    cdef Episode* episode
    ring.header.tail += count
    rm_order_stores()
    for index in range(count):
        episode = episodes + bounded(places[index].episode, ring.index.episodes.mapped)
        if link_of(<Row*>row) == 0:
            ends |= <uint32_t>1 << index
        run.next_states[index] = bounded(states_of(<Row*>row, 0)[0], ring.frames.mapped)
        owners[index] = bounded(episode.track, ring.index.track_count)
        episode.live -= 1
        row += stride
    for index in range(count):
        pop_row(nodes, tracks + owners[index])
    while ends:
        index, ends = lowest_bit(ends), ends & (ends - 1)
        final = states_of(row_at(ring, run.position + index), 0)[1]
        count_episode(ring.header, episode_at(&ring.index, places[index].episode), -1)
        release_slot(ring.index.episodes, places[index].episode)
        release_slot(ring.frames, final)
        prefetch(ring.frames.links + final)


cdef inline void _start_episodes(Ring* ring, Run* run, const char* states) noexcept nogil:
    """Where none is open, or the step does not start where it stopped."""
    cdef Slots* slots = ring.frames
    cdef size_t index, size = slots.frame_bytes
    cdef uint32_t starts = run.closed | rm_differ(slots.contents, run.states, states, size,
                                                  run.count)
    cdef bint is_break
    while starts:
        index, starts = lowest_bit(starts), starts & (starts - 1)
        is_break = not run.closed >> index & 1
        ring.header.silent_resets += is_break
        run.links[index], run.states[index] = 0, take_slot(slots)
        run.episodes[index] = start_episode(&ring.index, run.first + index + 1,
                                            ring.header.head + index, SILENT_RESET * is_break)
        count_episode(ring.header, episode_at(&ring.index, run.episodes[index]), 1)
        _prefetch_slot(slots, slots.free.first)
        _prefetch_slot(ring.index.episodes, ring.index.episodes.free.first)
        memcpy(slot_at(slots, run.states[index]), states + index * size, size)


cdef inline void _index_run(Ring* ring, const Run* run) noexcept nogil:
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef Place* places = ring.index.places + run.position
    cdef Track* tracks = ring.index.tracks + run.first + 1
    cdef Slots* nodes = ring.index.nodes
    cdef size_t index, count = run.count, position = run.position
    cdef Episode* episode
    cdef Place place
    for index in range(count):
        episode = episodes + bounded(run.episodes[index], ring.index.episodes.mapped)
        place = Place(run.episodes[index], <uint32_t>episode.length)
        episode.length += 1
        episode.live += 1
        places[index] = place
    for index in range(count):
        push_row(nodes, tracks + index, position + index)


cdef inline void _copy_values(Ring* ring, const Run* run, const NewSteps* steps) noexcept nogil:
    cdef size_t size = ring.frames.frame_bytes
    cdef const Span* column
    cdef size_t index
    rm_scatter(ring.frames.contents, size, run.next_states, steps.next_states[0] + run.first * size,
               size, run.count)
    for index in range(<size_t>ring.column_count):
        column = ring.columns + index
        rm_scatter(<char*>row_at(ring, run.position) + column.offset, ring.stride, NULL,
                   steps.columns[index] + run.first * column.size, column.size, run.count)


cdef inline void _make_live(Ring* ring, const Run* run, const NewSteps* steps,
                            const uint8_t* terminated, const uint8_t* truncated) noexcept nogil:
    # Any store could change what a pointer leads to, so the loops work on copies.
    cdef Header* header = ring.header
    cdef Track* track = ring.index.tracks + run.first + 1
    cdef char* before = <char*>row_at(ring, run.earlier)
    cdef char* row = <char*>row_at(ring, run.position)
    cdef size_t index, count = run.count, stride = ring.stride
    cdef int64_t head = header.head
    cdef const float* rewards = steps.rewards + run.first
    cdef double* masses = ring.tree.levels[0] + run.position if has_leaves(&ring.tree) else NULL
    cdef uint32_t flags
    for index in range(count):
        flags = (TERMINATED if terminated[index] else 0) | (TRUNCATED if truncated[index] else 0)
        (<Row*>row)[0] = Row(flags, rewards[index])
        states_of(<Row*>row, 0)[0] = run.states[index]
        states_of(<Row*>row, 0)[1] = run.next_states[index]
        row += stride
    row = <char*>row_at(ring, run.position)
    for index in range(count):  # a repair looks for a stray link or mass only just past the head
        flags = (<Row*>row).bits
        (<Row*>before).bits |= run.links[index]
        if masses != NULL:
            masses[index] = give_priority(ring, run.position + index, steps, run.first + index)
        rm_order_stores()
        header.head = head = head + 1
        rm_order_stores()
        track.open = head & -<int64_t>(flags == 0)  # a branch would often be mispredicted
        before, row, track = before + stride, row + stride, track + 1


cdef inline size_t append_run(Ring* ring, const NewSteps* steps, const uint8_t* terminated,
                              const uint8_t* truncated, size_t first) noexcept nogil:
    """Step i is of environment i. Returns how many it took from `first` on, which may be none.

    The sums above their masses are left for `refresh_newest`.
    """
    cdef int64_t previous = ring.index.tracks[first + 1].open - 1
    cdef size_t index, size = ring.frames.frame_bytes
    cdef size_t capacity = ring.capacity, rows = row_count(ring)
    cdef bint evicts = rows == capacity
    cdef Run run
    run.link = steps.count if previous < ring.header.tail else ring.header.head - previous
    if run.link + evicts > rows:
        return 0
    run.first, run.position = first, head_position(ring)
    run.earlier = rows_between(ring, run.link, run.position)
    run.count = min(<size_t>RUN_STEPS, FEWEST_STEPS + RUN_BYTES // (size + 1), steps.count - first)
    # It may neither wrap, nor fill the ring midway, nor go on from a row that is not live.
    run.count = min(run.count, run.link, capacity - max(run.position, run.earlier),
                    capacity - (run.link if evicts else rows))
    _find_run(ring, &run)
    if evicts:
        _evict_run(ring, &run)
    else:
        for index in range(run.count):
            run.next_states[index] = take_slot(ring.frames)
    _start_episodes(ring, &run, steps.states[0] + first * size)
    _index_run(ring, &run)
    _copy_values(ring, &run, steps)
    if evicts and run.position + RUN_STEPS + AHEAD <= capacity:
        _prefetch_evictions(ring, &run)
    _make_live(ring, &run, steps, terminated + first, truncated + first)
    return run.count
