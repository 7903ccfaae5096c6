# Appends rows to the ring and evicts them. O(1) a row, apart from copying its frames.
#
# A writer advances `tail`, writes, and only then advances `head`, so the live rows are whole
# wherever it stops.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from .episodes cimport (
    SILENT_RESET,
    WHOLE_EPISODES,
    episode_at,
    episode_of,
    forget_row,
    index_row,
    start_episode,
)
from .late_index cimport catch_up_index
from .lock cimport rm_order_stores
from .region cimport is_metered
from .ring cimport (
    LINK_SHIFT,
    MAX_FIELDS,
    NO_ROW,
    TERMINATED,
    TRUNCATED,
    Header,
    NewSteps,
    Priority,
    Ring,
    Row,
    Span,
    advance,
    count_episode,
    head_position,
    keep_priority,
    link_of,
    position_of,
    raise_ceiling,
    row_at,
    row_count,
    rows_between,
    states_of,
)
from .slots cimport NO_SLOT, FreeList, Slots, has_slots
from .states cimport (
    has_room,
    is_shift,
    oldest_frame,
    release_frame,
    release_state,
    shares_frames,
    state_equals,
    state_offset,
    store_frame,
    store_state,
)
from .tracks cimport Track
from .tree cimport has_leaves, refresh_range, set_mass

cdef enum:
    BREAK = NO_ROW - 1  # an episode was open, and the step does not go on from it


cdef inline bint _evict(Ring* ring, int fields, uint32_t position) noexcept nogil:
    """Drop the oldest row, and free what no later row needs. True if it ended an episode."""
    cdef const Row* row = row_at(ring, position)
    cdef bint ended = link_of(row) == 0
    cdef const uint32_t* states
    cdef Slots* slots
    cdef int field
    ring.header.tail += 1
    rm_order_stores()
    for field in range(fields):
        slots = ring.frames + field
        states = states_of(row, field)
        if slots.depth == 1:
            release_frame(slots, states[0], states[1])
        elif shares_frames(slots, states[0], states[1]):
            release_state(slots, states[0], True, states[1])
        else:
            release_state(slots, states[0], False, oldest_frame(slots, states[1]))
        if ended:
            release_state(slots, states[1], False, NO_SLOT)
    if ended:
        count_episode(ring.header, episode_of(&ring.index, position), -1)
    forget_row(&ring.index, position, ended)
    return ended


cdef inline void evict_oldest(Ring* ring) noexcept nogil:
    """With no row to take its place. The index must not lag."""
    cdef uint32_t position = position_of(ring, ring.header.tail)
    _evict(ring, ring.obs_count, position)
    if has_leaves(&ring.tree):
        set_mass(&ring.tree, position, 0)


cdef inline uint32_t _store_next_state(Slots* slots, uint32_t state, const char* frames,
                                       const char* next_frames) noexcept nogil:
    cdef size_t newest = (slots.depth - 1) * slots.frame_bytes
    if slots.depth == 1 or is_shift(slots, frames, next_frames):
        return store_frame(slots, state, frames + newest, next_frames + newest)
    return store_state(slots, state, frames + newest, next_frames)


cdef inline double give_priority(Ring* ring, uint32_t position, const NewSteps* steps,
                                 Py_ssize_t index) noexcept nogil:
    """Returns the row's mass, which the tree is yet to be told."""
    cdef Priority priority = Priority(ring.header.max_priority, ring.header.max_mass)
    if steps.priorities != NULL:
        priority = steps.priorities[index]
        raise_ceiling(ring.header, priority)
    keep_priority(ring, position, priority.value)
    return priority.mass


cdef inline bint _append(Ring* ring, int fields, const NewSteps* steps, Py_ssize_t index,
                         uint32_t track, int64_t previous, uint32_t flags) noexcept nogil:
    """Append one step, after the live row `previous`, or after NO_ROW or BREAK as a first step.

    Returns whether the row that it evicted, if any, ended an episode.
    """
    cdef Header* header = ring.header
    cdef uint32_t earlier, episode = 0, position = head_position(ring)
    cdef Row* row = row_at(ring, position)
    cdef Row* before
    cdef uint32_t[MAX_FIELDS] states
    cdef Slots* slots
    cdef Span* column
    cdef int field

    catch_up_index(ring)
    # Linking first keeps the shared state when `previous` is the row about to be evicted.
    if previous >= 0:
        earlier = rows_between(ring, header.head - previous, position)
        before, episode = row_at(ring, earlier), ring.index.places[earlier].episode
        before.bits |= <uint32_t>(header.head - previous) << LINK_SHIFT
        for field in range(fields):
            states[field] = states_of(before, field)[1]
    else:
        for field in range(fields):
            slots = ring.frames + field
            states[field] = store_state(
                slots, 0, NULL, steps.states[field] + state_offset(slots, index))
    cdef bint evicted_end = row_count(ring) == ring.capacity and _evict(ring, fields, position)
    if previous < 0:
        episode = start_episode(&ring.index, track, header.head, SILENT_RESET * (previous == BREAK))
        count_episode(header, episode_at(&ring.index, episode), 1)
    index_row(&ring.index, episode, position)

    row.bits = flags
    row.reward = steps.rewards[index]
    for field in range(fields):
        slots = ring.frames + field
        states_of(row, field)[0] = states[field]
        states_of(row, field)[1] = _store_next_state(
            slots, states[field], steps.states[field] + state_offset(slots, index),
            steps.next_states[field] + state_offset(slots, index))
    for field in range(ring.column_count):
        column = ring.columns + field
        memcpy(<char*>row + column.offset, steps.columns[field] + index * column.size, column.size)
    if has_leaves(&ring.tree):
        set_mass(&ring.tree, position, give_priority(ring, position, steps, index))
    rm_order_stores()
    header.head += 1
    rm_order_stores()
    return evicted_end


cdef inline bint _continues(Ring* ring, int fields, int64_t previous, const NewSteps* steps,
                            Py_ssize_t index) noexcept nogil:
    cdef const Row* row = row_at(
        ring, rows_between(ring, ring.header.head - previous, head_position(ring)))
    cdef const Slots* slots
    cdef int field
    for field in range(fields):
        slots = ring.frames + field
        if not state_equals(slots, states_of(row, field)[1],
                            steps.states[field] + state_offset(slots, index)):
            return False
    return True


cdef inline void _append_step(Ring* ring, int fields, const NewSteps* steps, Py_ssize_t index,
                              uint32_t env, uint32_t flags) noexcept nogil:
    cdef Track* track = ring.index.tracks + env + 1
    cdef int64_t previous = track.open - 1
    if previous < ring.header.tail:  # no episode is open, or a stalled environment's is gone
        previous = NO_ROW
    elif not _continues(ring, fields, previous, steps, index):
        previous = BREAK
        ring.header.silent_resets += 1
    _append(ring, fields, steps, index, env + 1, previous, flags)
    track.open = 0 if flags else ring.header.head


cdef inline void append_step(Ring* ring, const NewSteps* steps, Py_ssize_t index, uint32_t env,
                             uint32_t flags) noexcept nogil:
    """It joins the environment's open episode only if it starts where that stopped."""
    if ring.obs_count == 1:  # given a constant, the compiler drops the loops over fields
        _append_step(ring, 1, steps, index, env, flags)
    else:
        _append_step(ring, ring.obs_count, steps, index, env, flags)


cdef inline void chain_states(const Ring* ring, NewSteps* steps) noexcept nogil:
    """For an episode, whose `states` have one row more than it has steps."""
    cdef int field
    for field in range(ring.obs_count):
        steps.next_states[field] = steps.states[field] + state_offset(ring.frames + field, 1)


cdef inline bint has_room_for_a_step(const Ring* ring) noexcept nogil:
    """Room may have been made for a run's states as they were, and a thread can change them."""
    cdef int field
    if not is_metered(ring.backing):
        return True
    for field in range(ring.obs_count):
        if not has_room(ring.frames + field, 2 * ring.frames[field].depth):
            return False
    return has_slots(ring.index.episodes, 1)


cdef inline Py_ssize_t append_episode(Ring* ring, int fields, const NewSteps* steps,
                                      const uint8_t* terminated) noexcept nogil:
    """Append a closed episode. Returns how many evicted rows ended one, or -1 if room ran out.

    `terminated` has a flag for each step. If it is NULL, just the last is.
    """
    cdef Py_ssize_t index, evicted_ends = 0, last = steps.count - 1
    cdef uint32_t flags
    cdef bint is_terminal
    for index in range(steps.count):
        if not has_room_for_a_step(ring):
            return -1
        is_terminal = index == last if terminated == NULL else terminated[index] != 0
        flags = TERMINATED if is_terminal else TRUNCATED if index == last else 0
        evicted_ends += _append(ring, fields, steps, index, WHOLE_EPISODES,
                                ring.header.head - 1 if index else NO_ROW, flags)
    return evicted_ends


cdef inline void refresh_tree(Ring* ring) noexcept nogil:
    """Recompute the sums above every live row, touching no more of the tree than that."""
    _refresh_rows(ring, position_of(ring, ring.header.tail), row_count(ring))


cdef inline void _refresh_rows(Ring* ring, size_t start, size_t count) noexcept nogil:
    cdef size_t stop = start + count
    refresh_range(&ring.tree, start, min(stop, <size_t>ring.capacity))
    if stop > ring.capacity:
        refresh_range(&ring.tree, 0, stop - ring.capacity)


cdef inline void clear_ring(Ring* ring) noexcept nogil:
    """Drop every row. Ids go on from where they were."""
    cdef uint32_t index, start = position_of(ring, ring.header.tail), count = row_count(ring)
    cdef FreeList* free
    cdef int pool
    ring.header.tail = ring.header.head
    rm_order_stores()
    if has_leaves(&ring.tree):
        for index in range(count):
            ring.tree.levels[0][advance(ring, start, index)] = 0
        _refresh_rows(ring, start, count)
    ring.header.max_priority = ring.header.max_mass = 1
    ring.header.counted_from, ring.header.drawn = ring.header.head, 0
    ring.header.relabelled = ring.header.has_cuts = False
    ring.header.breaks = ring.header.whole_episodes = ring.header.unindexed = 0
    for pool in range(ring.pool_count):
        free = ring.pools[pool].free
        free.high_water = free.count = free.held = free.filled_bytes = 0
    memset(ring.index.tracks, 0, ring.index.track_count * sizeof(Track))
