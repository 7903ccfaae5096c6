# How far a row's episode, or its environment, goes on each side of it. Needs the ring's lock,
# and `catch_up_index`.

from libc.stdint cimport int64_t, uint32_t

from .episodes cimport Episode, episode_of, steps_after, track_of
from .ring cimport Ring, is_known
from .tracks cimport Track, find_position


cdef struct Reach:
    const Track* track
    uint32_t ordinal  # the row's, on that track
    int64_t before, after  # live rows


cdef inline uint32_t _oldest_known(const Ring* ring, const Track* track) noexcept nogil:
    if (ring.header.tail < ring.header.known_from
            and <uint32_t>(track.first_known - track.oldest) <= track.next - track.oldest):
        return track.first_known
    return track.oldest


cdef inline Reach reach_of(const Ring* ring, uint32_t position, bint across) noexcept nogil:
    """With `across`, past the ends of its episode."""
    cdef const Episode* episode = episode_of(&ring.index, position)
    cdef Reach reach
    reach.track = track_of(&ring.index, episode)
    reach.ordinal = episode.base + ring.index.places[position].step
    reach.after = steps_after(&ring.index, position)
    reach.before = episode.live - 1 - reach.after
    if across and is_known(ring, position):
        reach.after = <uint32_t>(reach.track.next - 1 - reach.ordinal)
        reach.before = max(reach.before,
                           <int64_t><uint32_t>(reach.ordinal - _oldest_known(ring, reach.track)))
    return reach


cdef inline const uint32_t* position_at(const Ring* ring, const Reach* reach,
                                        int64_t steps) noexcept nogil:
    """Where the position of the row so many steps away is noted. That row must be live."""
    return find_position(ring.index.nodes, reach.track, reach.ordinal + <uint32_t>steps)
