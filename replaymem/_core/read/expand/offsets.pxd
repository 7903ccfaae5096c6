# Moves each anchor by a signed number of steps, at a cost that does not depend on that number.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.episodes cimport Episode, Index, episode_of, steps_after, track_of
from ...store.prefetch cimport prefetch
from ...store.ring cimport Ring, is_known
from ...store.tracks cimport Track, find_position


cdef struct Offsets:
    size_t count
    uint32_t* positions  # the anchors, which the rows that are reached replace
    const int64_t* steps
    bint across  # whether to follow the environment past the ends of an episode
    uint8_t* valid  # written: false where it had to stop short


cdef inline uint32_t _oldest_known(const Ring* ring, const Track* track) noexcept nogil:
    if (ring.header.tail < ring.header.known_from
            and <uint32_t>(track.first_known - track.oldest) <= track.next - track.oldest):
        return track.first_known
    return track.oldest


cdef inline void expand_offsets(const Ring* ring, const Offsets* offsets) noexcept nogil:
    cdef const Index* index = &ring.index
    cdef const Episode* episode
    cdef const Track* track
    cdef uint32_t position, ordinal
    cdef int64_t before, after, steps
    cdef size_t entry
    for entry in range(offsets.count):
        prefetch(index.places + offsets.positions[entry])
    for entry in range(offsets.count):
        position = offsets.positions[entry]
        episode = episode_of(index, position)
        track, ordinal = track_of(index, episode), episode.base + index.places[position].step
        after = steps_after(index, position)
        before = episode.live - 1 - after
        if offsets.across and is_known(ring, position):
            after = <uint32_t>(track.next - 1 - ordinal)
            before = max(before, <int64_t><uint32_t>(ordinal - _oldest_known(ring, track)))
        steps = min(max(offsets.steps[entry], -before), after)
        offsets.valid[entry] = steps == offsets.steps[entry]
        offsets.positions[entry] = find_position(index.nodes, track, ordinal + <uint32_t>steps)[0]
