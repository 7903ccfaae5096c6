"""Appends rows to the ring and evicts them. O(1) a row, apart from copying its frames.

A writer advances `tail`, writes, and only then advances `head`, so the live rows are whole
wherever it stops.
"""

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset

from .lock cimport rm_order_stores
from .slots cimport FreeList, Slots
from .states cimport (
    has_room,
    is_shift,
    release_frame,
    shares_frames,
    state_equals,
    store_frames,
    trace_state,
)
from .tree cimport refresh_range, set_mass


cdef inline void _release_state(Slots* slots, uint32_t state, bint oldest_only) noexcept nogil:
    cdef uint32_t[MAX_DEPTH] frames
    cdef uint32_t index
    trace_state(slots, state, frames)
    for index in range(1 if oldest_only else slots.depth):
        release_frame(slots, frames[index])


cdef inline bint _evict(Ring* ring, const Row* row) noexcept nogil:
    """Drop the oldest row, and free what no later row needs. True if it ended a chain."""
    cdef bint ended = link_of(row) == 0
    cdef const uint32_t* states
    cdef Slots* slots
    cdef int key
    ring.header.tail += 1
    rm_order_stores()
    for key in range(ring.key_count):
        slots = ring.keys + key
        states = states_of(row, key)
        _release_state(slots, states[0], shares_frames(slots, states[0], states[1]))
        if ended:
            _release_state(slots, states[1], False)
    return ended


cdef inline uint32_t _store_next_state(Slots* slots, uint32_t state, const char* frames,
                                       const char* next_frames) noexcept nogil:
    if is_shift(slots, frames, next_frames):
        return store_frames(slots, state, next_frames + (slots.depth - 1) * slots.frame_bytes, 1)
    return store_frames(slots, state, next_frames, slots.depth)


cdef inline size_t _offset(const Slots* slots, Py_ssize_t index) noexcept nogil:
    return index * slots.depth * slots.frame_bytes


cdef bint _append(Ring* ring, const Steps* steps, Py_ssize_t index, int64_t previous,
                  uint32_t flags) noexcept nogil:
    """Append one step, after the live row `previous` or as a new chain's first.

    Returns whether the row that it evicted, if any, ended a chain.
    """
    cdef Header* header = ring.header
    cdef uint32_t position = position_of(ring, header.head)
    cdef Row* row = row_at(ring, position)
    cdef Row* before
    cdef uint32_t[MAX_FIELDS] states
    cdef Slots* slots
    cdef Span* column
    cdef int key

    # Linking first keeps the shared state when `previous` is the row about to be evicted.
    if previous != NO_ROW:
        before = row_at(ring, rows_between(ring, header.head - previous, position))
        before.bits |= <uint32_t>(header.head - previous) << LINK_SHIFT
        for key in range(ring.key_count):
            states[key] = states_of(before, key)[1]
    else:
        for key in range(ring.key_count):
            slots = ring.keys + key
            states[key] = store_frames(
                slots, 0, steps.states[key] + _offset(slots, index), slots.depth)
    cdef bint evicted_end = row_count(ring) == ring.capacity and _evict(ring, row)

    row.bits = flags
    row.reward = steps.rewards[index]
    if ring.mask_offset:
        (<float*>(<char*>row + ring.mask_offset))[0] = 0 if flags & TERMINATED else 1
    for key in range(ring.key_count):
        slots = ring.keys + key
        states_of(row, key)[0] = states[key]
        states_of(row, key)[1] = _store_next_state(
            slots, states[key], steps.states[key] + _offset(slots, index),
            steps.next_states[key] + _offset(slots, index))
    for key in range(ring.column_count):
        column = ring.columns + key
        memcpy(<char*>row + column.offset, steps.columns[key] + index * column.size, column.size)
    if ring.tree.height:
        set_mass(&ring.tree, position, header.max_mass)
    rm_order_stores()
    header.head += 1
    rm_order_stores()
    return evicted_end


cdef inline bint _continues(const Ring* ring, int64_t previous, const Steps* steps,
                            Py_ssize_t index) noexcept nogil:
    cdef const Row* row = row_at(ring, position_of(ring, previous))
    cdef const Slots* slots
    cdef int key
    for key in range(ring.key_count):
        slots = ring.keys + key
        if not state_equals(slots, states_of(row, key)[1],
                            steps.states[key] + _offset(slots, index)):
            return False
    return True


cdef void append_to_lane(Ring* ring, const Steps* steps, Py_ssize_t index, uint32_t lane,
                         uint32_t flags) noexcept nogil:
    """Append one step. It joins the lane's chain only if it starts where that stopped."""
    cdef int64_t previous = ring.lanes[lane] - 1
    if previous < ring.header.tail:  # no open chain, or a stalled lane's is gone
        previous = NO_ROW
    elif not _continues(ring, previous, steps, index):
        previous = NO_ROW
        ring.header.silent_resets += 1
    _append(ring, steps, index, previous, flags)
    ring.lanes[lane] = 0 if flags else ring.header.head


cdef Py_ssize_t append_episode(Ring* ring, Steps* steps, uint32_t last_flags) noexcept nogil:
    """Append a closed chain whose `states` have one row more than it has steps.

    Returns how many of the evicted rows ended a chain. In a file, room was made for the states as
    they then were; if another thread has since changed them to need more, it stops and returns -1.
    """
    cdef Py_ssize_t index, evicted_ends = 0
    cdef int key
    for key in range(ring.key_count):
        steps.next_states[key] = steps.states[key] + _offset(ring.keys + key, 1)
    for index in range(steps.count):
        for key in range(ring.key_count if ring.backing.file >= 0 else 0):
            if not has_room(ring.keys + key, 2 * ring.keys[key].depth):
                return -1
        evicted_ends += _append(ring, steps, index, ring.header.head - 1 if index else NO_ROW,
                                last_flags if index == steps.count - 1 else 0)
    return evicted_ends


cdef void refresh_tree(Ring* ring) noexcept nogil:
    """Recompute the sums above every live row, touching no more of the tree than that."""
    _refresh_rows(ring, position_of(ring, ring.header.tail), row_count(ring))


cdef void _refresh_rows(Ring* ring, size_t start, size_t count) noexcept nogil:
    cdef size_t stop = start + count
    refresh_range(&ring.tree, start, min(stop, <size_t>ring.capacity))
    if stop > ring.capacity:
        refresh_range(&ring.tree, 0, stop - ring.capacity)


cdef void clear_ring(Ring* ring) noexcept nogil:
    """Drop every row. Ids go on from where they were."""
    cdef uint32_t index, start = position_of(ring, ring.header.tail), count = row_count(ring)
    cdef FreeList* free
    cdef int key
    ring.header.tail = ring.header.head
    rm_order_stores()
    if ring.tree.height:
        for index in range(count):
            ring.tree.levels[0][advance(ring, start, index)] = 0
        _refresh_rows(ring, start, count)
    ring.header.max_priority = ring.header.max_mass = 1
    for key in range(ring.pool_count):
        free = ring.keys[key].free
        free.high_water = free.count = 0
    memset(ring.lanes, 0, ring.lane_count * sizeof(int64_t))
