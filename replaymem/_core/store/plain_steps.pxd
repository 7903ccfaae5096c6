# Appends steps whose observations have no stack and no compression, with a fraction of
# `append_step`'s work. The index is left to catch up when it is read. Needs the ring's lock.
#
# Steps go in groups, whose rows do not wrap. First their old rows are evicted. Then the loop of
# include/steps.h writes each row with its first field and first column, and links it to its
# environment's last. The other fields and columns follow, and then the few steps that end or begin
# an episode. Only then are the rows live.
#
# A step's next state takes the slot of the state that it evicts, so frames stay in the order of
# their rows, which the processor foresees. Only an episode's first state lies elsewhere. The slot
# that would be in order there is that of the final frame before it, which is held until then.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy

from .append cimport give_priority
from .episodes cimport SILENT_RESET, Place, episode_at, start_episode
from .group cimport (
    RM_BROKEN,
    Group,
    rm_beginning,
    rm_end,
    rm_link_to,
    rm_place,
    rm_rows_back,
    rm_track,
    rm_write_group,
)
from .late_index cimport let_index_lag, note_evictions
from .lock cimport rm_order_stores
from .prefetch cimport prefetch, prefetch_span
from .ring cimport (
    GROUP_ROWS,
    LINK_SHIFT,
    NewSteps,
    Ring,
    Row,
    Span,
    count_episode,
    head_position,
    row_at,
    row_count,
    states_of,
)
from .short cimport RM_LOADED_BYTES, rm_copy_value
from .slots cimport Slots, held_at, hold_slot, release_slot, slot_at, take_held_slot, take_slot
from .tree cimport has_leaves, refresh_range

cdef enum:
    AHEAD = 24  # rows


cdef inline Row* _row_of(const Group* group, int64_t index) noexcept nogil:
    return <Row*>(group.records + index * group.stride)


cdef inline rm_track* _track_of(const Group* group, size_t index) noexcept nogil:
    return group.tracks + (index if group.envs == NULL else <size_t>group.envs[index])


cdef inline void _load_slot(const Slots* slots, uint32_t slot) noexcept nogil:
    prefetch_span(slots.contents + slot * slots.slot_bytes, min(slots.slot_bytes, RM_LOADED_BYTES))


cdef inline void _release(Slots* slots, uint32_t slot) noexcept nogil:
    """It will soon be taken again."""
    release_slot(slots, slot)
    prefetch(slots.links + slot)
    _load_slot(slots, slot)


cdef inline void _swap_in_held_slots(Ring* ring, const Group* group, int field) noexcept nogil:
    """Each takes the place of the first state that its step evicts, and that one is released.

    A held slot's `use` is that step's id, modulo 2**32. If the guess was wrong, it is released.
    """
    cdef Slots* slots = ring.frames + field
    cdef uint32_t index, slot
    cdef uint32_t* states
    while slots.free.held:
        index = held_at(slots, slots.free.first_held).use - group.head
        if <uint32_t>(index - group.count) < ring.env_count:  # among the steps that come next
            return
        slot = take_held_slot(slots)
        if index < group.count and ring.index.places[group.position + index].step == 0:
            states = states_of(_row_of(group, index), field)
            slot, states[0] = states[0], slot
        _release(slots, slot)


cdef inline void _vacate_rows(Ring* ring, const Group* group) noexcept nogil:
    """Afterwards each row has a free slot as its state."""
    cdef int64_t index
    cdef int field
    if group.live == group.capacity:
        note_evictions(ring, group.position, group.count)
        ring.header.tail += group.count
        rm_order_stores()
        for field in range(ring.obs_count):
            _swap_in_held_slots(ring, group, field)
        return
    for index in range(group.count):
        _row_of(group, index).bits = 1 << LINK_SHIFT  # so that it seems to end no episode
        for field in range(ring.obs_count):
            states_of(_row_of(group, index), field)[0] = take_slot(ring.frames + field)


cdef inline void _compare_other_fields(Ring* ring, Group* group, const NewSteps* steps,
                                       size_t first) noexcept nogil:
    """Notes the row that each step may go on from, or else its own."""
    cdef int64_t index, link
    cdef const Slots* slots
    cdef const Row* last
    cdef int field
    for index in range(group.count):
        link = rm_link_to(group, _track_of(group, index), index)
        group.last_rows[index] = index - rm_rows_back(group, link, index)
        last = _row_of(group, group.last_rows[index])
        for field in range(1, ring.obs_count if link else 0):
            slots = ring.frames + field
            if memcmp(slot_at(slots, states_of(last, field)[1]),
                      steps.states[field] + (first + index) * slots.frame_bytes, slots.frame_bytes):
                _track_of(group, index).open = RM_BROKEN


cdef inline void _store_other_field(Slots* slots, const Group* group, int field,
                                    const char* frames) noexcept nogil:
    cdef size_t size = slots.frame_bytes
    cdef uint32_t state
    cdef uint32_t* states
    cdef int64_t index
    for index in range(group.count):
        _load_slot(slots, states_of(_row_of(group, index + group.ahead), field)[0])
        states = states_of(_row_of(group, index), field)
        state = states_of(_row_of(group, group.last_rows[index]), field)[1]
        states[0], states[1] = state, states[0]
        memcpy(slot_at(slots, states[1]), frames + index * size, size)


cdef inline void _store_other_column(const Group* group, Span column,
                                     const char* values) noexcept nogil:
    cdef char* out = group.records + column.offset
    cdef int64_t index, stride = group.stride
    for index in range(group.count):
        rm_copy_value(out + index * stride, values + index * column.size, column.size)


cdef inline void _forget_episode(Ring* ring, const Group* group, rm_end end) noexcept nogil:
    cdef int64_t heir = end.index + <int64_t>ring.env_count  # its environment's next, if in step
    cdef int field
    if ring.header.breaks or ring.header.whole_episodes:  # or else spare the cache miss
        count_episode(ring.header, episode_at(&ring.index, end.episode), -1)
    _release(ring.index.episodes, end.episode)
    prefetch(_row_of(group, heir))
    prefetch(group.places + heir)
    hold_slot(ring.frames, end.final, group.head + heir)
    for field in range(1, ring.obs_count):
        hold_slot(ring.frames + field, states_of(_row_of(group, end.index), field)[1],
                  group.head + heir)


cdef inline void _begin_episode(Ring* ring, const Group* group, const NewSteps* steps, size_t first,
                                rm_beginning beginning) noexcept nogil:
    cdef size_t index = beginning.index
    cdef uint32_t slot = start_episode(
        &ring.index, _track_of(group, index) - <rm_track*>ring.index.tracks, group.head + index,
        SILENT_RESET * beginning.is_break)
    cdef Slots* slots
    cdef int field
    ring.index.places[group.position + index] = Place(slot, 0)
    ring.header.silent_resets += beginning.is_break
    ring.header.breaks += beginning.is_break
    for field in range(ring.obs_count):
        slots = ring.frames + field
        slot = take_slot(slots)
        states_of(_row_of(group, index), field)[0] = slot
        memcpy(slot_at(slots, slot), steps.states[field] + (first + index) * slots.frame_bytes,
               slots.frame_bytes)


cdef inline void _append_group(Ring* ring, Group* group, const NewSteps* steps,
                               size_t first) noexcept nogil:
    cdef int64_t number
    _vacate_rows(ring, group)
    if ring.obs_count > 1:
        _compare_other_fields(ring, group, steps, first)
    rm_write_group(group)
    for number in range(group.end_count):
        _forget_episode(ring, group, group.ends[number])
    for number in range(1, ring.obs_count):
        _store_other_field(ring.frames + number, group, number,
                           steps.next_states[number] + first * ring.frames[number].frame_bytes)
    for number in range(1, ring.column_count):
        _store_other_column(group, ring.columns[number],
                            steps.columns[number] + first * ring.columns[number].size)
    for number in range(group.beginning_count):
        _begin_episode(ring, group, steps, first, group.beginnings[number])
    if has_leaves(&ring.tree):
        for number in range(group.count):
            ring.tree.levels[0][group.position + number] = give_priority(
                ring, group.position + number, steps, first + number)
        refresh_range(&ring.tree, group.position, group.position + group.count)
    rm_order_stores()
    ring.header.head += group.count
    rm_order_stores()


cdef inline void append_plain_steps(Ring* ring, const NewSteps* steps, const int64_t* envs,
                                    const uint8_t* flags) noexcept nogil:
    """Step i is of `envs[i]`, or else of environment i. No environment has two."""
    cdef Span column = ring.columns[0] if ring.column_count else Span(0, 0)
    cdef size_t first = 0, count = steps.count
    cdef Group* group = <Group*>ring.group
    let_index_lag(ring)
    group.capacity, group.stride = ring.capacity, ring.stride
    group.frames, group.frame_bytes = ring.frames.contents, ring.frames.frame_bytes
    group.column_offset, group.column_bytes = column.offset, column.size
    while first < count:
        group.head, group.position = ring.header.head, head_position(ring)
        group.live = row_count(ring)
        group.count = min(<int64_t>min(<size_t>GROUP_ROWS, count - first),
                          group.capacity - group.position,
                          group.capacity - group.live or group.capacity)
        group.ahead = min(<int64_t>AHEAD, group.capacity - group.position - group.count)
        group.records = <char*>row_at(ring, group.position)
        group.places = <rm_place*>(ring.index.places + group.position)
        group.envs = envs + (0 if envs == NULL else first)
        group.tracks = <rm_track*>ring.index.tracks + 1 + (first if envs == NULL else 0)
        group.states = steps.states[0] + first * group.frame_bytes
        group.next_states = steps.next_states[0] + first * group.frame_bytes
        group.values = steps.columns[0] + first * column.size if ring.column_count else group.states
        group.rewards, group.flags = steps.rewards + first, flags + first
        _append_group(ring, group, steps, first)
        first += group.count
