# Tells when steps hardly ever go on from the one before, so that the episodes found are not real.

from libc.stdint cimport int64_t, uint32_t

from .ring cimport Header, Ring

cdef enum:
    TRIAL_STEPS = 100  # of one environment, before anything is concluded
    MOST_BREAKS = 90  # in so many


cdef inline int64_t count_breaks(const Header* header) noexcept nogil:
    return header.silent_resets - header.cleared_resets


cdef inline int64_t percent_broken(Ring* ring, void* unused) noexcept nogil:
    """Of the steps that followed an open episode, or 0 unless it is most. Needs the lock."""
    cdef int64_t breaks = count_breaks(ring.header)
    cdef int64_t compared = max(ring.header.head - ring.header.uncompared, breaks)
    cdef uint32_t track
    if breaks >= MOST_BREAKS and <double>breaks * TRIAL_STEPS > <double>compared * MOST_BREAKS:
        for track in range(1, ring.index.track_count):
            if (ring.index.tracks[track].next >= TRIAL_STEPS
                    or breaks >= <int64_t>TRIAL_STEPS * ring.env_count):  # a load counts anew
                return <int64_t>(100.0 * breaks / compared)
    return 0
