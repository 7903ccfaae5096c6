# The rows that start a window of one length, with a sum tree of their own, so that such a row is
# drawn at once however few there are. A bit a row says which they are, and the tree has a leaf for
# every eight rows.
#
# It is a process's own, and writers know nothing of it. Before each use it catches up with the rows
# that were added and with the log of masses. What it says of evicted rows is stale, so only nodes
# that lie wholly above live rows may be read. Needs the ring's lock.

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free

from .late_index cimport catch_up_index
from .reach cimport Reach, position_at, reach_of
from .ring cimport Ring, advance, position_of, row_count
from .tree cimport FAN, Tree, has_leaves, lay_out_tree, refresh_range, set_mass

cdef enum:
    KEPT_STARTS = 8  # lengths; the one that was used longest ago makes way
    CHANGE_COST = 16  # of following one change, in rows that could be listed afresh

cdef struct Starts:
    uint32_t after  # how many steps must follow a row; 0 while this is unused
    bint across
    int64_t head, mass_changes  # the header's when it last caught up; no head is negative
    int64_t last_use
    uint8_t* bits
    Tree sums


cdef inline bint _mark(const Ring* ring, Starts* starts, uint32_t position) noexcept nogil:
    cdef bint is_start = reach_of(ring, position, starts.across).after >= starts.after
    cdef uint8_t* bits = starts.bits + position // FAN
    bits[0] = bits[0] & ~(1 << position % FAN) | is_start << position % FAN
    return is_start


cdef inline double _group_mass(const Ring* ring, const Starts* starts, size_t group) noexcept nogil:
    cdef double mass = 0
    cdef int row
    for row in range(FAN if starts.bits[group] else 0):
        if starts.bits[group] >> row & 1:
            mass += ring.tree.levels[0][group * FAN + row] if has_leaves(&ring.tree) else 1
    return mass


cdef inline void _sum_above(const Ring* ring, Starts* starts, uint32_t position) noexcept nogil:
    cdef double mass = _group_mass(ring, starts, position // FAN)
    if starts.sums.levels[0][position // FAN] != mass:
        set_mass(&starts.sums, position // FAN, mass)


cdef inline void _sum_rows(const Ring* ring, Starts* starts, size_t start,
                           size_t stop) noexcept nogil:
    cdef size_t group
    for group in range(start // FAN, (stop + FAN - 1) // FAN):
        starts.sums.levels[0][group] = _group_mass(ring, starts, group)
    refresh_range(&starts.sums, start // FAN, (stop + FAN - 1) // FAN)


cdef inline void sum_afresh(const Ring* ring, Starts* starts) noexcept nogil:
    cdef size_t start = position_of(ring, ring.header.tail), stop = start + row_count(ring)
    _sum_rows(ring, starts, start, min(stop, <size_t>ring.capacity))
    if stop > ring.capacity:
        _sum_rows(ring, starts, 0, stop - ring.capacity)


cdef inline void _follow_adds(const Ring* ring, Starts* starts, int64_t first) noexcept nogil:
    """A new row may complete the window of one earlier row."""
    cdef uint32_t added, earlier, position
    cdef Reach reach
    for added in range(ring.header.head - first):
        position = position_of(ring, first + added)
        _mark(ring, starts, position)
        _sum_above(ring, starts, position)
        reach = reach_of(ring, position, False)
        if <uint32_t>(reach.ordinal - reach.track.oldest) >= starts.after:
            earlier = position_at(ring, &reach, -<int64_t>starts.after)[0]
            if _mark(ring, starts, earlier):
                _sum_above(ring, starts, earlier)


cdef inline void _catch_up(const Ring* ring, Starts* starts) noexcept nogil:
    cdef int64_t entry, first = max(starts.head, ring.header.tail)
    cdef int64_t changes = ring.header.mass_changes - starts.mass_changes
    cdef uint32_t age, position, tail = position_of(ring, ring.header.tail)
    if (starts.head < 0 or not 0 <= changes <= ring.mass_log_size
            or (ring.header.head - first + changes) * CHANGE_COST > row_count(ring)):
        for age in range(row_count(ring)):
            _mark(ring, starts, advance(ring, tail, age))
        sum_afresh(ring, starts)
    else:
        _follow_adds(ring, starts, first)
        for entry in range(starts.mass_changes, ring.header.mass_changes):
            position = ring.mass_log[entry & (ring.mass_log_size - 1)]
            if position < ring.capacity:
                _sum_above(ring, starts, position)
    starts.head, starts.mass_changes = ring.header.head, ring.header.mass_changes


cdef inline bint _allocate(const Ring* ring, Starts* starts) noexcept nogil:
    cdef size_t groups = (<size_t>ring.capacity + FAN - 1) // FAN
    cdef size_t nodes = groups + groups // (FAN - 1) + 128  # each level is rounded up
    cdef double* memory = <double*>calloc(nodes * sizeof(double) + groups, 1)
    if memory == NULL:
        return False
    lay_out_tree(&starts.sums, memory, groups)
    starts.bits = <uint8_t*>(memory + nodes)
    return True


cdef inline Starts* find_starts(const Ring* ring, Starts* kept, uint32_t after,
                                bint across) noexcept nogil:
    """Those with `after` steps after them, up to date, or NULL if there is no memory."""
    cdef Starts* starts = NULL
    cdef Starts* idlest = kept
    cdef int64_t uses = 0
    cdef int index
    for index in range(KEPT_STARTS):
        uses = max(uses, kept[index].last_use)
        if kept[index].after == after and kept[index].across == across:
            starts = kept + index
        if kept[index].last_use < idlest.last_use:
            idlest = kept + index
    if starts == NULL:
        if idlest.bits == NULL and not _allocate(ring, idlest):
            return NULL
        starts = idlest
        starts.after, starts.across, starts.head = after, across, -1
    starts.last_use = uses + 1
    catch_up_index(ring)
    _catch_up(ring, starts)
    return starts


cdef inline void free_starts(Starts* kept) noexcept nogil:
    cdef int index
    for index in range(KEPT_STARTS):
        free(kept[index].sums.levels[0])
