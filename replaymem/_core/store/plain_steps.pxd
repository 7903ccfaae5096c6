# Appends the steps of environments whose observation is one plain field, with a fraction of
# `append_step`'s work. A step's frame takes the slot of the frame that it evicts. Nothing reads the
# link of such a frame, so it is not written.
#
# It is one loop, so that the work on a row fills the wait for the memory of later ones.
# Needs the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from .append cimport give_priority
from .bounds cimport bounded
from .episodes cimport SILENT_RESET, Episode, Place, episode_at, start_episode
from .lock cimport rm_order_stores
from .prefetch cimport foreseen, prefetch, prefetch_near, prefetch_span
from .ring cimport (
    LINK_SHIFT,
    Header,
    NewSteps,
    Ring,
    Row,
    Span,
    count_episode,
    head_position,
    link_of,
    row_at,
    rows_between,
    states_of,
)
from .slots cimport Slots, release_slot, slot_at, take_slot
from .tracks cimport Track, pop_row, push_row
from .tree cimport has_leaves


cdef extern from "short.h" nogil:
    const size_t RM_LOADED_BYTES
    ctypedef void* rm_stepper
    rm_stepper rm_stepper_for(size_t size) noexcept
    bint rm_step_frames(rm_stepper stepper, const char* one, const char* other, char* out,
                        const char* source, size_t size, const char* later_out,
                        const char* later_one) noexcept
    void rm_copy_value(char* out, const char* source, size_t size) noexcept
    bint unlikely(bint condition) noexcept  # Cython's own

cdef enum:  # in rows
    AHEAD = 32  # what is evicted there is loaded now, and those rows twice as early
    SOON = 8  # what the step there goes on from is loaded now

# Steps of neighbouring environments, whose last rows are neighbours too. Neither those rows nor the
# new ones wrap, and the ring is full for all of them or for none.
cdef struct Run:
    size_t first, stop  # among the steps
    size_t env, position  # of the first
    size_t link  # how many rows back each one's last row is
    Py_ssize_t back  # the same, as a difference of positions
    size_t ahead, soon  # 0 if those rows would wrap
    bint evicts

ctypedef const uint8_t* EachStep

# Of each step, or of a lone one, which so gets code without the loop.
ctypedef fused Flags:
    EachStep
    uint32_t


cdef inline bint _has_plain_states(const Ring* ring) noexcept nogil:
    return ring.obs_count == 1 and ring.frames.depth == 1 and ring.frames.chunks == NULL


cdef inline Row* _row_on(Row* row, Py_ssize_t rows, Py_ssize_t stride) noexcept nogil:
    return <Row*>(<char*>row + rows * stride)


cdef inline void _prefetch_slot(const Slots* slots, uint32_t slot) noexcept nogil:
    prefetch(slots.links + slot)
    prefetch_span(slots.contents + slot * slots.slot_bytes,
                  min(slots.slot_bytes, RM_LOADED_BYTES))


cdef inline void _forget_episode(Ring* ring, uint32_t episode, uint32_t final) noexcept nogil:
    count_episode(ring.header, episode_at(&ring.index, episode), -1)
    release_slot(ring.index.episodes, episode)
    release_slot(ring.frames, final)
    prefetch(ring.frames.links + final)


cdef inline uint32_t _begin_episode(Ring* ring, const Track* track, bint is_break) noexcept nogil:
    cdef uint32_t episode = start_episode(&ring.index, track - ring.index.tracks, ring.header.head,
                                          SILENT_RESET * is_break)
    ring.header.silent_resets += is_break
    count_episode(ring.header, episode_at(&ring.index, episode), 1)
    _prefetch_slot(ring.index.episodes, ring.index.episodes.free.first)
    return episode


cdef inline uint32_t _store_first_state(Slots* slots, const char* state) noexcept nogil:
    cdef uint32_t slot = take_slot(slots)
    _prefetch_slot(slots, slots.free.first)
    rm_copy_value(slot_at(slots, slot), state, slots.frame_bytes)
    return slot


cdef inline void _store_the_rest(Ring* ring, const NewSteps* steps, size_t index,
                                 size_t position) noexcept nogil:
    cdef const Span* column
    cdef int field
    for field in range(1, ring.column_count):
        column = ring.columns + field
        rm_copy_value(<char*>row_at(ring, position) + column.offset,
                      steps.columns[field] + index * column.size, column.size)
    if has_leaves(&ring.tree):
        ring.tree.levels[0][position] = give_priority(ring, position, steps, index)


cdef inline Run find_run(Ring* ring, const int64_t* envs, size_t first,
                         size_t count) noexcept nogil:
    """Step i is of `envs[i]`, or else of environment i. The run from `first` on may be empty."""
    cdef size_t env = first if envs == NULL else <size_t>envs[first]
    cdef Run run = Run(first, first, env, head_position(ring), 0, 0, 0, 0, False)
    cdef size_t capacity = ring.capacity, rows = ring.header.head - ring.header.tail
    cdef int64_t previous = ring.index.tracks[run.env + 1].open - 1
    run.link = count if previous < ring.header.tail else <size_t>(ring.header.head - previous)
    if run.link >= rows or not _has_plain_states(ring):  # the first: its last row may be evicted
        return run
    cdef size_t earlier = rows_between(ring, run.link, run.position)
    run.back, run.evicts = earlier - run.position, rows == capacity
    cdef size_t room = capacity - max(run.position, earlier, 0 if run.evicts else rows)
    run.ahead = AHEAD if room > AHEAD else 0
    run.soon = SOON if room > AHEAD and run.link > SOON else 0
    cdef size_t stop = min(count, first + room - run.ahead)
    run.stop = stop if envs == NULL else first + 1
    while run.stop < stop and envs[run.stop] == envs[run.stop - 1] + 1:
        run.stop += 1
    return run


cdef inline size_t append_run(Ring* ring, Run run, const NewSteps* steps,
                              Flags given_flags) noexcept nogil:
    """It stops early at an environment that is out of step, and returns where it stopped.

    The sums above the masses are left for `refresh_newest`.
    """
    # Any store could change what a pointer leads to, so the loop works on copies.
    cdef Header* header = ring.header
    cdef Slots* nodes = ring.index.nodes
    cdef Track* tracks = ring.index.tracks
    cdef Episode* episodes = <Episode*>ring.index.episodes.contents
    cdef char* frames = ring.frames.contents
    cdef size_t size = ring.frames.frame_bytes, stride = ring.stride, position = run.position
    cdef int64_t head = header.head
    cdef Span column = ring.columns[0] if ring.column_count else Span(0, 0)
    cdef bint has_more = ring.column_count > 1 or has_leaves(&ring.tree)
    cdef rm_stepper stepper = rm_stepper_for(size)
    cdef const char* states = steps.states[0]
    cdef const char* next_states = steps.next_states[0]
    cdef const char* values = steps.columns[0] if ring.column_count else states
    cdef const float* rewards = steps.rewards

    cdef Track* track = tracks + run.env + 1
    cdef Place* place = ring.index.places + position
    cdef Row* row = row_at(ring, position)
    cdef Row* before
    cdef Episode* episode
    cdef uint32_t state, next_state, slot, flags, later = 0, owner = run.env
    cdef bint is_closed
    cdef size_t index
    for index in range(run.first, run.stop):
        is_closed = track.open + <int64_t>run.link != head + 1
        if unlikely(is_closed and track.open > header.tail):
            return index

        if run.evicts:
            header.tail += 1
            rm_order_stores()
            prefetch(_row_on(row, 2 * AHEAD, stride))
            prefetch_near(episodes + place[run.ahead].episode)
            later = states_of(_row_on(row, run.ahead, stride), 0)[0]
            next_state = bounded(states_of(row, 0)[0], ring.frames.mapped)
            episode = episodes + bounded(place.episode, ring.index.episodes.mapped)
            episode.live -= 1
            owner = foreseen(episode.track, owner + 1)
            pop_row(nodes, tracks + bounded(owner, ring.index.track_count))
            if unlikely(link_of(row) == 0):
                _forget_episode(ring, place.episode, states_of(row, 0)[1])
        else:
            next_state = take_slot(ring.frames)

        # If no episode is open, that row is another's, but it is live.
        before = _row_on(row, run.back, stride)
        state = bounded(states_of(before, 0)[1], ring.frames.mapped)
        prefetch_near(episodes + place[run.back + <Py_ssize_t>run.soon].episode)
        if unlikely(rm_step_frames(
                stepper, frames + state * size, states + index * size, frames + next_state * size,
                next_states + index * size, size, frames + later * size,
                frames + states_of(_row_on(before, run.soon, stride), 0)[1] * size) or is_closed):
            slot = _begin_episode(ring, track, not is_closed)
            state = _store_first_state(ring.frames, states + index * size)
        else:
            slot = place[run.back].episode
            before.bits |= <uint32_t>run.link << LINK_SHIFT

        episode = episodes + bounded(slot, ring.index.episodes.mapped)
        place[0] = Place(slot, <uint32_t>episode.length)
        episode.length += 1
        episode.live += 1
        push_row(nodes, track, position)

        if Flags is uint32_t:
            flags = given_flags
        else:
            flags = given_flags[index]
        row[0] = Row(flags, rewards[index])
        states_of(row, 0)[0], states_of(row, 0)[1] = state, next_state
        rm_copy_value(<char*>row + column.offset, values + index * column.size, column.size)
        if has_more:
            _store_the_rest(ring, steps, index, position)
        rm_order_stores()
        header.head = head = head + 1
        rm_order_stores()
        track.open = head & -<int64_t>(flags == 0)  # a branch would often be mispredicted
        position, track, place, row = position + 1, track + 1, place + 1, _row_on(row, 1, stride)
    return run.stop
