# Picks some of the anchors, and for each another step of its episode to take a goal from.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ...store.reach cimport Reach, position_at, reach_of
from ...store.ring cimport Ring
from ...store.stream cimport Stream, next_below, next_fraction

cdef enum:
    FUTURE, FINAL, EPISODE

cdef struct Goals:
    size_t count
    double share
    int strategy
    Stream* stream
    const uint32_t* anchors
    uint32_t* positions  # written, like `picked`; the anchor itself if it was not picked
    uint8_t* picked


cdef inline void expand_goals(const Ring* ring, const Goals* goals) noexcept nogil:
    """The number picked is the share, rounded at random, and every such subset is as likely."""
    cdef size_t index, left = <size_t>(goals.share * goals.count)
    cdef int64_t earliest
    cdef Reach reach
    left += next_fraction(goals.stream) < goals.share * goals.count - left
    for index in range(goals.count):
        goals.positions[index] = goals.anchors[index]
        goals.picked[index] = next_below(goals.stream, goals.count - index) < left
        if goals.picked[index]:
            left -= 1
            reach = reach_of(ring, goals.anchors[index], False)
            earliest = (reach.after if goals.strategy == FINAL
                        else 0 if goals.strategy == FUTURE else -reach.before)
            goals.positions[index] = position_at(
                ring, &reach, earliest + next_below(goals.stream, reach.after - earliest + 1))[0]
