# Commits memory ahead of an add, so that the add itself cannot fail. Needs the ring's lock.

from libc.errno cimport ENOMEM
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp

from .codec cimport OLDEST_AGE, encode_key
from .jpegs cimport jpeg_at
from .packed cimport chunks_for, codec_scratch
from .region cimport Backing, commit, is_metered, map_section
from .ring cimport NewSteps, Ring, Row, link_of, position_of, row_at, row_count, states_of
from .slots cimport Slots, has_slots, high_water_after
from .states cimport has_room, is_shift, shares_frames, state_offset
from .tracks cimport most_nodes

cdef enum:
    MOST_GROWTH_BYTES = 1 << 24
    HUGE_BYTES = 1 << 22

cdef struct Taken:
    int64_t frames, chunks


cdef inline bint _commit_array(Backing* backing, const Slots* slots, int section, size_t width,
                               uint64_t held, uint64_t count) noexcept nogil:
    cdef size_t least = 0
    if not is_metered(backing):  # it is free until touched, and a small piece gets no huge pages
        least = min(slots.reserved * width, <size_t>HUGE_BYTES)
    return commit(backing, slots.sections + section, held * width,
                  max(<size_t>count * width, least))


cdef inline bint commit_slots(Ring* ring, Slots* slots, uint64_t count) noexcept nogil:
    if count > slots.mapped:
        if not (_commit_array(ring.backing, slots, 0, sizeof(uint32_t), slots.mapped, count) and
                _commit_array(ring.backing, slots, 1, slots.slot_bytes, slots.mapped, count)):
            return False
        ring.header.growths += 1
        slots.free.committed = slots.mapped = count
    return True


cdef inline bint map_pools(Ring* ring) noexcept nogil:
    """Map what other processes have committed."""
    cdef Slots* slots
    cdef size_t count
    cdef int pool
    for pool in range(ring.pool_count):
        slots = ring.pools + pool
        count = slots.free.committed
        if not (map_section(ring.backing, slots.sections, count * sizeof(uint32_t))
                and map_section(ring.backing, slots.sections + 1, count * slots.slot_bytes)):
            return False
        slots.mapped = count
    return True


cdef inline bint _grow(Ring* ring, Slots* slots, uint64_t needed) noexcept nogil:
    if needed > slots.reserved:
        ring.backing.error = ENOMEM
        return False
    cdef uint64_t spare = min(needed // 4 + 16, MOST_GROWTH_BYTES // (slots.slot_bytes + 4))
    return (commit_slots(ring, slots, min(needed + spare, <uint64_t>slots.reserved))
            or commit_slots(ring, slots, needed))


cdef inline bint _have_slots(Ring* ring, Slots* slots, uint64_t taken) noexcept nogil:
    return has_slots(slots, taken) or _grow(ring, slots, high_water_after(slots, taken))


cdef inline uint64_t _nodes_after(const Ring* ring, uint64_t added) noexcept nogil:
    """For all the rows, since the index may have yet to take some in."""
    cdef uint64_t tracks = min(<uint64_t>ring.index.track_count, ring.header.head + added)
    return min(most_nodes(row_count(ring) + added, tracks), <uint64_t>ring.index.nodes.reserved)


cdef inline bint _have_nodes(Ring* ring, uint64_t added) noexcept nogil:
    cdef uint64_t needed = _nodes_after(ring, added)
    return needed <= ring.index.nodes.mapped or _grow(ring, ring.index.nodes, needed)


cdef inline bint _have_frames(Ring* ring, Slots* slots, uint64_t frames, uint64_t whole_frames,
                              uint64_t chunks) noexcept nogil:
    return _have_slots(ring, slots, frames) and (slots.chunks == NULL or _have_slots(
        ring, slots.chunks, chunks + whole_frames * chunks_for(slots, slots.most_bytes)))


cdef inline bint _have_states(Ring* ring, uint64_t states) noexcept nogil:
    """For so many more states, even if they share no frame and none compresses."""
    cdef uint64_t frames
    cdef int field
    for field in range(ring.obs_count):
        frames = states * ring.frames[field].depth
        if not _have_frames(ring, ring.frames + field, frames, frames, 0):
            return False
    return True


cdef inline bint has_room_for_steps(const Ring* ring, uint64_t count) noexcept nogil:
    """For a step of each of so many environments."""
    cdef int field
    for field in range(ring.obs_count):
        if not has_room(ring.frames + field, 2 * count * ring.frames[field].depth):
            return False
    return (has_slots(ring.index.episodes, count)
            and _nodes_after(ring, count) <= ring.index.nodes.mapped)


cdef inline bint make_room_for_steps(Ring* ring, uint64_t count) noexcept nogil:
    return (_have_states(ring, 2 * count) and _have_slots(ring, ring.index.episodes, count)
            and _have_nodes(ring, count))


cdef inline bint make_room_for_texts(Ring* ring, uint64_t texts, uint64_t chunks) noexcept nogil:
    return _have_slots(ring, ring.texts, texts) and _have_slots(ring, ring.texts.chunks, chunks)


cdef inline uint64_t _chunks_of(Slots* slots, const char* frames, size_t count) noexcept nogil:
    """At most, since a delta takes no more than a key frame."""
    cdef uint64_t chunks = 0
    cdef size_t frame, size = slots.frame_bytes
    for frame in range(count if slots.chunks != NULL else 0):
        chunks += chunks_for(
            slots, jpeg_at(frames + frame * size).size if slots.is_jpeg
            else encode_key(frames + frame * size, size, codec_scratch(slots)).size)
    return chunks


cdef inline Taken _taken_by(Slots* slots, const NewSteps* steps, int field, size_t step,
                            const uint8_t* joins) noexcept nogil:
    cdef const char* state = steps.states[field] + state_offset(slots, step)
    cdef const char* next_state = steps.next_states[field] + state_offset(slots, step)
    cdef size_t depth = slots.depth, new = 1 if is_shift(slots, state, next_state) else depth
    cdef Taken taken = Taken(
        new, _chunks_of(slots, next_state + (depth - new) * slots.frame_bytes, new))
    if step == 0 or (joins != NULL and not joins[step]):
        taken.frames += depth
        taken.chunks += _chunks_of(slots, state, depth)
    return taken


cdef inline uint32_t _freed_by(const Ring* ring, int field, int64_t id) noexcept nogil:
    """The frames that evicting a live row frees at once, at least."""
    cdef const Slots* slots = ring.frames + field
    cdef const Row* row = row_at(ring, position_of(ring, id))
    cdef const uint32_t* states = states_of(row, field)
    if slots.chunks != NULL:  # later deltas may need them
        return 0
    return ((1 if shares_frames(slots, states[0], states[1]) else slots.depth)
            + (0 if link_of(row) else slots.depth))


cdef inline bint _grow_for_run(Ring* ring, int field, const NewSteps* steps,
                               const uint8_t* joins) noexcept nogil:
    """Work out the most that the steps take, less what they evict, and one worst step more."""
    cdef Slots* slots = ring.frames + field
    cdef int64_t step, evicted, head = ring.header.head, worst_step = 2 * slots.depth
    cdef int64_t outlived = ring.capacity + worst_step + OLDEST_AGE  # no frame is needed longer
    cdef Taken one, held = Taken(0, 0), most = held
    for step in range(steps.count):
        one = _taken_by(slots, steps, field, step, joins)
        held = Taken(held.frames + one.frames, held.chunks + one.chunks)
        most = Taken(max(most.frames, held.frames), max(most.chunks, held.chunks))
        if slots.eager:  # freed slots are not the first to be taken
            continue
        evicted = head + step - ring.capacity
        if ring.header.tail <= evicted < head:
            held.frames -= _freed_by(ring, field, evicted)
        elif step >= outlived:
            one = _taken_by(slots, steps, field, step - outlived, joins)
            held = Taken(held.frames - one.frames, held.chunks - one.chunks)
    return _have_frames(ring, slots, most.frames + worst_step, worst_step, most.chunks)


cdef inline bint make_room_for_run(Ring* ring, const NewSteps* steps, uint64_t episodes,
                                   const uint8_t* joins) noexcept nogil:
    """For steps of one track, in at most so many episodes.

    If memory is metered, `joins` says which go on from the one before, or is NULL if all do.
    """
    if not (_have_slots(ring, ring.index.episodes, episodes + 1)
            and _have_nodes(ring, steps.count)):
        return False
    cdef uint64_t states = steps.count + episodes
    if not is_metered(ring.backing):  # otherwise the worst case would be far too much
        return _have_states(ring, states)
    cdef int field
    for field in range(ring.obs_count):
        if not (has_room(ring.frames + field, (states + 2) * ring.frames[field].depth)
                or _grow_for_run(ring, field, steps, joins)):
            return False
    return True


cdef inline void find_joins(const Ring* ring, const NewSteps* steps, uint8_t* joins) noexcept nogil:
    """Clear the entries of the steps that start elsewhere than the one before them stopped."""
    cdef size_t step, size
    cdef int field
    for step in range(1, <size_t>steps.count):
        for field in range(ring.obs_count if joins[step] else 0):
            size = state_offset(ring.frames + field, 1)
            joins[step] &= memcmp(steps.states[field] + step * size,
                                  steps.next_states[field] + (step - 1) * size, size) == 0
