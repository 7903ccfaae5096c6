# Recomputes all that follows from the live rows: free lists, tracks, texts' uses and the tree.
#
# It serves a lock whose holder died, and a directory that is opened again. It trusts nothing, needs
# no memory, and may itself be cut short and run again. O(rows). Needs the ring's lock.

from libc.stdint cimport int32_t, int64_t, uint32_t

from ..values.format cimport MAX_TEXT_BYTES
from .episodes cimport WHOLE_EPISODES, Episode, Index, Place, episode_at, episode_of, steps_before
from .ledger cimport settle_receipt
from .packed cimport Packed, age_at, age_of, chunks_for, packed_at, size_of
from .rewrite cimport undo_rewrite
from .ring cimport (
    GROUP_ROWS,
    LINK_SHIFT,
    TERMINATED,
    Ring,
    Row,
    advance,
    count_episode,
    link_of,
    position_of,
    row_at,
    row_count,
    states_of,
    text_of,
)
from .slots cimport NO_SLOT, Slots, empty_free_list, link_at, release_slot
from .states cimport oldest_frame
from .texts cimport Text, fill_buckets, text_at
from .tracks cimport Track, find_position, push_row
from .tree cimport MAX_MASS, Arc, has_leaves, mend_tree


cdef extern from *:
    const uint32_t USED "0x80000000u"  # marks a slot, in its link; no slot number is this large


cdef inline bint _claim(Slots* slots, uint32_t slot) noexcept nogil:
    if slot >= slots.free.high_water or slots.links[slot] & USED:
        return False
    slots.links[slot] |= USED
    return True


cdef inline bint _claim_packed(Slots* slots, uint32_t slot, uint32_t age) noexcept nogil:
    if not _claim(slots, slot):
        return False
    cdef Packed packed = packed_at(slots, slot)[0]
    for _ in range(chunks_for(slots, size_of(packed))):
        if not _claim(slots.chunks, packed.first_chunk):
            return False
        packed.first_chunk = link_at(slots.chunks, packed.first_chunk)
    slots.chunks.free.filled_bytes += size_of(packed)
    return (0 < size_of(packed) <= slots.most_bytes and age_of(packed) == age
            and not (age and slots.is_jpeg))


cdef inline bint _claim_frame(Slots* slots, uint32_t slot, uint32_t heir) noexcept nogil:
    """What `release_frame` would free."""
    if slots.chunks == NULL:
        return _claim(slots, slot)
    if age_at(slots, heir):
        return link_at(slots, heir) == slot
    cdef uint32_t age
    for age in reversed(range(age_at(slots, slot) + 1)):
        if not _claim_packed(slots, slot, age):
            return False
        slot = link_at(slots, slot)
    return True


cdef inline bint _claim_state(Slots* slots, uint32_t state, bint oldest_only,
                              uint32_t heir) noexcept nogil:
    cdef uint32_t younger
    for younger in reversed(range(slots.depth)):
        if state >= slots.free.high_water or not (
                (oldest_only and younger) or _claim_frame(slots, state, heir)):
            return False
        heir, state = state, link_at(slots, state)
    return True


cdef inline bint _claim_row(Ring* ring, uint32_t position, int field) noexcept nogil:
    """Mark the frames that evicting the row would free, so that each is marked exactly once."""
    cdef Slots* slots = ring.frames + field
    cdef const Row* row = row_at(ring, position)
    cdef const uint32_t* states = states_of(row, field)
    if states[1] >= slots.free.high_water or not _claim_state(
            slots, states[0], slots.depth > 1 and link_at(slots, states[1]) == states[0],
            oldest_frame(slots, states[1])):
        return False
    if link_of(row) == 0:
        return _claim_state(slots, states[1], False, NO_SLOT)
    return states_of(row_at(ring, advance(ring, position, link_of(row))), field)[0] == states[1]


cdef inline void _unmark(Slots* slots) noexcept nogil:
    cdef uint32_t slot
    for slot in range(slots.free.high_water if slots != NULL else 0):
        if slots.links[slot] & USED:
            slots.links[slot] &= ~USED


cdef inline void _free_unmarked(Slots* slots) noexcept nogil:
    cdef uint32_t slot
    if slots != NULL:
        empty_free_list(slots)
        for slot in range(slots.free.high_water):
            if slots.links[slot] & USED:
                slots.links[slot] &= ~USED
            else:
                release_slot(slots, slot)


cdef inline void _reopen(Ring* ring, uint32_t position, int64_t id) noexcept nogil:
    """The row's episode was open, though its track may name a row that never became live."""
    cdef uint32_t track, slot = ring.index.places[position].episode
    if slot < ring.index.episodes.free.high_water:
        track = episode_at(&ring.index, slot).track
        if WHOLE_EPISODES < track < ring.index.track_count:
            ring.index.tracks[track].open = id + 1


cdef inline bint mend_links(Ring* ring) noexcept nogil:
    """A writer links to its rows before they are live. False if ids or links are impossible."""
    if not (0 <= ring.header.tail <= ring.header.head < <int64_t>1 << 62
            and ring.header.head - ring.header.tail <= ring.capacity):
        return False
    cdef uint32_t age, size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef Row* row
    for age in range(size):
        row = row_at(ring, advance(ring, tail, age))
        if link_of(row) >= size - age + GROUP_ROWS:
            return False
        if link_of(row) >= size - age:
            _reopen(ring, advance(ring, tail, age), ring.header.tail + age)
            row.bits &= (1 << LINK_SHIFT) - 1
    return True


cdef inline bint _reindex_row(Ring* ring, uint32_t position, int64_t id) noexcept nogil:
    cdef Index* index = &ring.index
    cdef Place place = index.places[position]
    if place.episode >= index.episodes.free.high_water:
        return False
    cdef Episode* episode = episode_at(index, place.episode)
    if episode.track >= index.track_count or index.episodes.links[place.episode] & USED:
        return False
    cdef Track* track = index.tracks + episode.track
    if episode.live == 0:
        episode.base = track.next - place.step
        count_episode(ring.header, episode, 1)
    if <uint32_t>(episode.base + place.step) != track.next or not push_row(
            index.nodes, track, position):
        return False
    episode.live += 1
    if id < ring.header.known_from:
        track.first_known = track.next
    cdef uint32_t link = link_of(row_at(ring, position))
    if link:
        return index.places[advance(ring, position, link)].episode == place.episode
    if not 0 <= episode.length <= ring.header.head + 1:
        return False
    # A writer counts its row before that is live, or leaves the index to lag.
    episode.length += <int32_t>(place.step + 1 - <uint32_t>episode.length)
    return (episode.length >= episode.live and 0 <= episode.first_id <= id + 1 - episode.length
            and _claim(index.episodes, place.episode))


cdef inline bint _is_open(const Ring* ring, const Track* track) noexcept nogil:
    """A writer notes its row as the end of the open episode before or after that is live."""
    if not ring.header.tail < track.open <= ring.header.head or track.next == track.oldest:
        return False
    cdef uint32_t last = position_of(ring, track.open - 1)
    return (row_at(ring, last).bits & ~TERMINATED == 0
            and find_position(ring.index.nodes, track, track.next - 1)[0] == last)


cdef inline bint reindex(Ring* ring) noexcept nogil:
    """Lay the tracks anew, in the nodes committed for their rows. The links must be sound."""
    cdef Index* index = &ring.index
    cdef uint32_t age, number, tail = position_of(ring, ring.header.tail)
    cdef Track* track
    ring.header.breaks = ring.header.whole_episodes = ring.header.unindexed = 0
    index.nodes.free.high_water = 0
    empty_free_list(index.nodes)
    for number in range(index.track_count):
        track = index.tracks + number
        if track.levels or track.next or track.oldest:
            track[0] = Track(track.open, 0, 0, 0, 0, 0, 0)
    _unmark(index.episodes)
    for number in range(index.episodes.free.high_water):
        episode_at(index, number).live = 0
    for age in range(row_count(ring)):
        if not _reindex_row(ring, advance(ring, tail, age), ring.header.tail + age):
            return False
    _free_unmarked(index.episodes)
    for number in range(index.track_count):
        track = index.tracks + number
        if track.open and not _is_open(ring, track):
            track.open = 0
    return True


cdef inline bint mend_masses(Ring* ring, bint everywhere) noexcept nogil:
    cdef Arc live = Arc(position_of(ring, ring.header.tail), row_count(ring), ring.capacity,
                        GROUP_ROWS)
    return mend_tree(&ring.tree, live, everywhere) and 0 <= ring.header.max_mass <= MAX_MASS


cdef inline bint rebuild_frames(Ring* ring, int field) noexcept nogil:
    """The links of the rows must be sound."""
    cdef uint32_t age, tail = position_of(ring, ring.header.tail)
    cdef Slots* slots = ring.frames + field
    _unmark(slots)
    _unmark(slots.chunks)
    if slots.chunks != NULL:
        slots.chunks.free.filled_bytes = 0
    for age in range(row_count(ring)):
        if not _claim_row(ring, advance(ring, tail, age), field):
            return False
    _free_unmarked(slots)
    _free_unmarked(slots.chunks)
    return True


cdef inline bint bases_fit(const Ring* ring, int field) noexcept nogil:
    """A pool has room only for each track's oldest row to depend on frames of evicted ones.

    The frames and the index must be sound.
    """
    cdef const Slots* slots = ring.frames + field
    cdef uint32_t age, position, state, tail = position_of(ring, ring.header.tail)
    cdef const Episode* episode
    for age in range(row_count(ring) if slots.chunks != NULL else 0):
        position = advance(ring, tail, age)
        episode = episode_of(&ring.index, position)
        state = states_of(row_at(ring, position), field)[0]
        if (steps_before(&ring.index, position) == 0
                and <uint32_t>(episode.base + ring.index.places[position].step)
                != ring.index.tracks[episode.track].oldest
                and age_at(slots, oldest_frame(slots, state))):
            return False
    return True


cdef inline bint _use_text(Slots* texts, uint32_t slot) noexcept nogil:
    if slot >= texts.free.high_water:
        return False
    cdef Text* text = text_at(texts, slot)
    cdef uint32_t chunk = text.first_chunk
    text.uses += 1
    for _ in range(chunks_for(texts, text.size) if text.uses == 1 else 0):
        if not _claim(texts.chunks, chunk):
            return False
        chunk = link_at(texts.chunks, chunk)
    return text.size <= MAX_TEXT_BYTES


cdef inline bint rebuild_texts(Ring* ring) noexcept nogil:
    cdef uint32_t age, slot, tail = position_of(ring, ring.header.tail)
    cdef Slots* texts = ring.texts
    cdef int column
    _unmark(texts.chunks)
    for slot in range(texts.free.high_water):
        text_at(texts, slot).uses = 0
    for age in range(row_count(ring)):
        for column in range(ring.column_count):
            if ring.is_text[column] and not _use_text(
                    texts, text_of(ring, advance(ring, tail, age), column)):
                return False
    _free_unmarked(texts.chunks)
    empty_free_list(texts)
    for slot in range(texts.free.high_water):
        if not text_at(texts, slot).uses:
            release_slot(texts, slot)
    fill_buckets(texts)
    return True


cdef inline bint rebuild(Ring* ring) noexcept nogil:
    """False if the rows themselves are damaged, which no death of a writer can cause."""
    settle_receipt(ring)
    if not (undo_rewrite(ring) and mend_links(ring) and reindex(ring)):
        return False
    cdef int field
    for field in range(ring.obs_count):
        if not (rebuild_frames(ring, field) and bases_fit(ring, field)):
            return False
    if ring.texts != NULL and not rebuild_texts(ring):
        return False
    return not has_leaves(&ring.tree) or mend_masses(ring, False)
