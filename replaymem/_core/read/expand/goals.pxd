# Picks some of the anchors, and for each another step of its episode to take a goal from.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.episodes cimport episode_of
from ...store.late_index cimport catch_up_index
from ...store.prefetch cimport prefetch
from ...store.reach cimport Reach, position_at, reach_of
from ...store.ring cimport Ring, prefetch_row
from ...store.stream cimport Stream, next_below, next_fraction
from .offsets cimport TOGETHER

cdef enum:
    FUTURE, FINAL, EPISODE

cdef struct Goals:
    size_t count, batch_size
    double share
    int strategy
    Stream* stream
    const uint32_t* anchors
    uint32_t* positions  # written, like `picked`; the anchor itself if it was not picked
    uint8_t* picked


cdef inline const uint32_t* _draw_goal(const Ring* ring, const Goals* goals,
                                       uint32_t anchor) noexcept nogil:
    """Returns where its position is noted."""
    cdef Reach reach = reach_of(ring, anchor, False)
    cdef int64_t earliest = (reach.after if goals.strategy == FINAL
                             else 0 if goals.strategy == FUTURE else -reach.before)
    return position_at(ring, &reach,
                       earliest + next_below(goals.stream, reach.after - earliest + 1))


cdef inline void _expand_some_goals(const Ring* ring, const Goals* goals, size_t start,
                                    size_t stop) noexcept nogil:
    cdef (const uint32_t*)[TOGETHER] noted
    cdef size_t entry
    for entry in range(start, stop):
        prefetch(episode_of(&ring.index, goals.anchors[entry]))
    for entry in range(start, stop):
        noted[entry - start] = (_draw_goal(ring, goals, goals.anchors[entry])
                                if goals.picked[entry] else goals.anchors + entry)
        prefetch(noted[entry - start])
    for entry in range(start, stop):
        goals.positions[entry] = noted[entry - start][0]
        prefetch_row(ring, goals.positions[entry])


cdef inline void _pick_in_batch(const Ring* ring, const Goals* goals, size_t start) noexcept nogil:
    """The number picked is the share, rounded at random, and every such subset is as likely."""
    cdef size_t entry, stop = start + goals.batch_size
    cdef size_t left = <size_t>(goals.share * goals.batch_size)
    left += next_fraction(goals.stream) < goals.share * goals.batch_size - left
    for entry in range(start, stop):
        prefetch(ring.index.places + goals.anchors[entry])
        goals.picked[entry] = next_below(goals.stream, stop - entry) < left
        left -= goals.picked[entry]


cdef inline void expand_goals(const Ring* ring, const Goals* goals) noexcept nogil:
    cdef size_t batch, start = 0
    catch_up_index(ring)
    for batch in range(goals.count // goals.batch_size if goals.count else 0):
        _pick_in_batch(ring, goals, batch * goals.batch_size)
    while start < goals.count:
        _expand_some_goals(ring, goals, start, min(start + TOGETHER, goals.count))
        start += TOGETHER
