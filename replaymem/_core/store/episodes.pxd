# The index of episodes and environments: whose each row is, and how far along.
#
# The rows' places, and each episode's `first_id`, `track` and rough `length`, are the truth. A
# repair works out the rest from them. The rest may also lag: see late_index.pxd. The index lies
# apart from the rows, so that sampling never loads it. Needs the ring's lock.

from libc.stdint cimport int32_t, int64_t, uint32_t

from .bounds cimport bounded
from .slots cimport Slots, release_slot, take_slot
from .tracks cimport Track, pop_row, push_row

cdef enum:
    WHOLE_EPISODES = 0  # the track of `add_episode`; that of environment e is e + 1
    SILENT_RESET = 0x5E7B9A31  # an `origin`; older files have stray bytes in its place

cdef struct Place:
    uint32_t episode  # a slot
    uint32_t step  # modulo 2**32; the episode's length supplies the rest

cdef struct Episode:
    int64_t first_id  # even once that row is evicted
    int64_t length  # evicted steps included
    uint32_t track
    uint32_t base  # a step's ordinal on the track is this much more
    uint32_t live  # how many of its rows are
    uint32_t origin

cdef struct Index:
    Place* places  # by ring position
    Track* tracks
    uint32_t track_count
    Slots* episodes
    Slots* nodes


cdef inline Episode* episode_at(const Index* index, uint32_t slot) noexcept nogil:
    return <Episode*>index.episodes.contents + bounded(slot, index.episodes.mapped)


cdef inline Episode* episode_of(const Index* index, uint32_t position) noexcept nogil:
    return episode_at(index, index.places[position].episode)


cdef inline Track* track_of(const Index* index, const Episode* episode) noexcept nogil:
    return index.tracks + bounded(episode.track, index.track_count)


cdef inline uint32_t steps_after(const Index* index, uint32_t position) noexcept nogil:
    return <uint32_t>episode_of(index, position).length - 1 - index.places[position].step


cdef inline uint32_t steps_before(const Index* index, uint32_t position) noexcept nogil:
    """Of those that are live."""
    return episode_of(index, position).live - 1 - steps_after(index, position)


cdef inline int64_t step_of(const Index* index, uint32_t position) noexcept nogil:
    cdef int64_t length = episode_of(index, position).length  # which may lag
    return length + <int32_t>(index.places[position].step - <uint32_t>length)


cdef inline uint32_t start_episode(Index* index, uint32_t track, int64_t first_id,
                                   uint32_t origin) noexcept nogil:
    cdef uint32_t slot = take_slot(index.episodes)
    episode_at(index, slot)[0] = Episode(first_id, 0, track, index.tracks[track].next, 0, origin)
    return slot


cdef inline void index_row(Index* index, uint32_t slot, uint32_t position) noexcept nogil:
    """Note the next step of the episode in `slot`, which must be the newest on its track."""
    cdef Episode* episode = episode_at(index, slot)
    index.places[position] = Place(slot, <uint32_t>episode.length)
    episode.length += 1
    episode.live += 1
    push_row(index.nodes, track_of(index, episode), position)


cdef inline void forget_row(Index* index, uint32_t position, bint is_last) noexcept nogil:
    """For the oldest row of the ring."""
    cdef Episode* episode = episode_of(index, position)
    episode.live -= 1
    pop_row(index.nodes, track_of(index, episode))
    if is_last:
        release_slot(index.episodes, index.places[position].episode)
