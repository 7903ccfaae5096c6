# Lets the index lag behind the rows, so that a loop which never reads it does not pay for it.
#
# While it lags, each row's place and each episode's `first_id`, `track` and `origin` are right, as
# are `Track.open` and `step_of`. Whoever uses more of it calls `catch_up_index` first. That takes
# time for each row since, and often for each track, and needs no memory. Needs the ring's lock.

from libc.stdint cimport int32_t, int64_t, uint32_t

from .episodes cimport Episode, Index, Place, episode_at, episode_of, forget_row, track_of
from .ring cimport Ring, advance, position_of, rows_between
from .tracks cimport NODE_ENTRIES, Track, find_position, pop_row, push_row

cdef enum:
    MOST_LAG = 1 << 29  # in rows; a step must stay within 2**31 of its episode's noted length
    TRACKS_A_ROW = 16  # dropping fewer rows than this share of the tracks beats visiting those


cdef inline void _drop_evicted(const Ring* ring, Track* track, uint32_t tail,
                               int64_t kept) noexcept nogil:
    """Of the rows that the index has, the `kept` from the position `tail` on are still live."""
    cdef const uint32_t* noted = NULL
    cdef Episode* episode
    while track.oldest != track.next:
        if kept:  # a leaf holds its positions side by side
            noted = (noted + 1 if noted != NULL and track.oldest % NODE_ENTRIES
                     else find_position(ring.index.nodes, track, track.oldest))
            if rows_between(ring, tail, noted[0]) < kept:
                episode = episode_of(&ring.index, noted[0])
                episode.live = episode.base + <uint32_t>episode.length - track.oldest
                return
        pop_row(ring.index.nodes, track)


cdef inline void _take_in(const Index* index, uint32_t position) noexcept nogil:
    cdef Place place = index.places[position]
    cdef Episode* episode = episode_at(index, place.episode)
    cdef Track* track = track_of(index, episode)
    if episode.live == 0 or track.oldest == track.next:
        episode.base, episode.live = track.next - place.step, 0
    episode.length += <int32_t>(place.step + 1 - <uint32_t>episode.length)
    episode.live += 1
    push_row(index.nodes, track, position)


cdef inline void _catch_up_index(const Ring* ring) noexcept nogil:
    cdef int64_t tail = ring.header.tail, first = max(ring.header.unindexed - 1, tail)
    cdef uint32_t number, position = position_of(ring, tail)
    for number in range(ring.index.track_count if ring.header.indexed_tail < tail else 0):
        _drop_evicted(ring, ring.index.tracks + number, position, first - tail)
    position = position_of(ring, first)
    for _ in range(ring.header.head - first):
        _take_in(&ring.index, position)
        position = advance(ring, position, 1)
    ring.header.unindexed = 0


cdef inline void catch_up_index(const Ring* ring) noexcept nogil:
    if ring.header.unindexed:
        _catch_up_index(ring)


cdef inline void let_index_lag(const Ring* ring) noexcept nogil:
    if ring.header.head - ring.header.unindexed > MOST_LAG:
        catch_up_index(ring)
    if not ring.header.unindexed:
        ring.header.unindexed, ring.header.indexed_tail = ring.header.head + 1, ring.header.tail


cdef inline void note_evictions(Ring* ring, uint32_t position, int64_t count) noexcept nogil:
    """Before the oldest rows go, while the index lags. A few it drops at once."""
    cdef int64_t row, tail = ring.header.tail
    if (count * TRACKS_A_ROW < ring.index.track_count and ring.header.indexed_tail == tail
            and tail + count < ring.header.unindexed):
        for row in range(count):
            forget_row(&ring.index, position + row, False)
        ring.header.indexed_tail += count
