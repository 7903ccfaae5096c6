# Appends rows that come from another buffer. They lie on the track of `add_episode`, so they meet
# no environment's open episode, and they keep their flags. Needs the ring's lock.

from libc.stdint cimport int64_t, uint32_t

from .append cimport _append, _continues
from .episodes cimport WHOLE_EPISODES
from .ring cimport NO_ROW, NewSteps, Ring, position_of
from .tracks cimport Track, find_position


cdef inline bint _ends_track(const Ring* ring, int64_t id) noexcept nogil:
    cdef const Track* track = ring.index.tracks + WHOLE_EPISODES
    return (ring.header.tail <= id < ring.header.head and track.oldest != track.next
            and find_position(ring.index.nodes, track, track.next - 1)[0] == position_of(ring, id))


cdef inline void append_copy(Ring* ring, const NewSteps* steps, Py_ssize_t index, int64_t previous,
                             uint32_t flags) noexcept nogil:
    """It goes on from the row `previous`, unless that is NO_ROW or another has come between."""
    if not (_ends_track(ring, previous)
            and _continues(ring, ring.obs_count, previous, steps, index)):
        previous = NO_ROW
    _append(ring, ring.obs_count, steps, index, WHOLE_EPISODES, previous, flags)
