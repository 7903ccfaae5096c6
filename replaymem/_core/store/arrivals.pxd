# Appends rows that another buffer took first. They keep their tracks, flags and episodes.
# Needs the ring's lock.

from libc.stdint cimport int64_t, uint32_t

from .append cimport BREAK, _append, _continues
from .episodes cimport WHOLE_EPISODES
from .late_index cimport catch_up_index
from .ring cimport NO_ROW, NewSteps, Ring, position_of, rows_between
from .tracks cimport Track, find_position

cdef enum:  # what a row follows, if not an id, NO_ROW or BREAK
    NEWEST = BREAK - 1


cdef inline int64_t _last_to_follow(const Ring* ring, uint32_t number) noexcept nogil:
    """The id that a row of this track could go on from. It is below the tail if there is none."""
    cdef const Track* track = ring.index.tracks + number
    if number != WHOLE_EPISODES:
        return track.open - 1
    catch_up_index(ring)
    if track.oldest == track.next:
        return NO_ROW
    return ring.header.tail + rows_between(
        ring, position_of(ring, ring.header.tail),
        find_position(ring.index.nodes, track, track.next - 1)[0])


cdef inline void append_arrival(Ring* ring, const NewSteps* steps, Py_ssize_t index,
                                uint32_t track, int64_t follows, uint32_t flags,
                                bint stays_open) noexcept nogil:
    """It begins an episode if another row has come between, or its state does not fit."""
    cdef int64_t previous = _last_to_follow(ring, track)
    if follows == NO_ROW or (follows != BREAK and previous < ring.header.tail):
        previous = NO_ROW
    elif follows not in (NEWEST, previous) or not _continues(ring, ring.obs_count, previous, steps,
                                                             index):
        previous = NO_ROW if track == WHOLE_EPISODES else BREAK
        ring.header.silent_resets += previous == BREAK
    _append(ring, ring.obs_count, steps, index, track, previous, flags)
    if track != WHOLE_EPISODES:
        ring.index.tracks[track].open = ring.header.head if stays_open else 0
