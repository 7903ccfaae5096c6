# Tells when live steps hardly ever go on from the one before, so that their episodes are not real.

from libc.stdint cimport int64_t, uint32_t

from .episodes cimport WHOLE_EPISODES
from .late_index cimport catch_up_index
from .ring cimport Ring, row_count
from .slots cimport slots_in_use
from .tracks cimport Track

cdef enum:
    TRIAL_STEPS = 100  # of one environment, before anything is concluded
    MOST_BREAKS = 90  # in so many


cdef inline bint may_be_broken(const Ring* ring) noexcept nogil:
    """It needs no lock."""
    return ring.header.silent_resets >= MOST_BREAKS and (
        ring.header.breaks >= min(<int64_t>MOST_BREAKS, max(ring.capacity // 2, <uint32_t>9)))


cdef inline int64_t percent_broken(Ring* ring, void* unused) noexcept nogil:
    """Of the steps that followed an open episode, or 0 unless it is nearly all. Needs the lock."""
    catch_up_index(ring)
    cdef const Track* whole = ring.index.tracks + WHOLE_EPISODES
    cdef int64_t breaks = ring.header.breaks
    cdef int64_t joins = (<int64_t>row_count(ring) - <uint32_t>(whole.next - whole.oldest)
                          - slots_in_use(ring.index.episodes) + ring.header.whole_episodes)
    cdef uint32_t track, most_steps = 0
    cdef int64_t used_tracks = 0
    if joins < 0 or breaks * TRIAL_STEPS <= (breaks + joins) * MOST_BREAKS:
        return 0
    for track in range(1, ring.index.track_count):
        used_tracks += ring.index.tracks[track].levels != 0
        most_steps = max(most_steps, ring.index.tracks[track].next)
    # A track's count lacks the rows that were evicted before a load, or before the index caught up.
    if most_steps >= TRIAL_STEPS or ring.header.silent_resets >= TRIAL_STEPS * used_tracks:
        return 100 * breaks // (breaks + joins)
    return 0
