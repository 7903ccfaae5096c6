# Draws by mass among the newest rows, from a sum tree that may say anything of the others.
#
# The rows are covered by the few nodes that lie wholly above them. A draw picks one of those and
# descends from it, so no mass outside the stretch can round it away.

from libc.stdint cimport uint8_t, uint32_t

from ...store.prefetch cimport prefetch
from ...store.ring cimport Ring, position_of, prefetch_row
from ...store.starts cimport Starts
from ...store.stream cimport Stream, next_below, next_fraction
from ...store.tree cimport FAN, MAX_LEVELS, has_leaves

cdef enum:
    MOST_NODES = 4 * FAN * MAX_LEVELS  # up and down the levels, on both sides of the wrap
    TOGETHER = 64  # draws that descend a level at a time, so that their cache misses overlap

cdef struct Stretch:
    const double* masses  # by position; NULL if every row has 1
    const uint8_t* bits  # which rows count; NULL if all do
    (double*)[MAX_LEVELS] sums  # level 1 is the first above the rows
    size_t count  # of the nodes that have mass, oldest first
    uint32_t[MOST_NODES] nodes
    uint8_t[MOST_NODES] levels
    double[MOST_NODES + 1] before  # the mass of those before each; the last entry is the total


cdef inline double _mass(const Stretch* stretch, int level, size_t node) noexcept nogil:
    if level:
        return stretch.sums[level][node]
    if stretch.bits != NULL and not stretch.bits[node // FAN] >> node % FAN & 1:
        return 0
    return 1 if stretch.masses == NULL else stretch.masses[node]


cdef inline void _cover(Stretch* stretch, size_t start, size_t stop) noexcept nogil:
    cdef int level
    cdef size_t width
    cdef double mass
    while start < stop:
        level, width = 0, 1
        while start % (width * FAN) == 0 and start + width * FAN <= stop:
            level, width = level + 1, width * FAN
        mass = _mass(stretch, level, start >> 3 * level)
        if mass > 0:
            stretch.nodes[stretch.count], stretch.levels[stretch.count] = start >> 3 * level, level
            stretch.before[stretch.count + 1] = stretch.before[stretch.count] + mass
            stretch.count += 1
        start += width


cdef inline double cover_newest(Stretch* stretch, const Ring* ring, const Starts* starts,
                                uint32_t rows) noexcept nogil:
    """Returns their mass. Only `starts` count, unless it is NULL, and then there are priorities."""
    cdef size_t start = position_of(ring, ring.header.head - rows), stop = start + rows
    cdef int level
    stretch.masses = ring.tree.levels[0] if has_leaves(&ring.tree) else NULL
    stretch.bits = NULL if starts == NULL else starts.bits
    for level in range(1, MAX_LEVELS):
        stretch.sums[level] = (ring.tree.levels[level] if starts == NULL
                               else starts.sums.levels[level - 1])
    stretch.count, stretch.before[0] = 0, 0
    _cover(stretch, start, min(stop, <size_t>ring.capacity))
    if stop > ring.capacity:
        _cover(stretch, 0, stop - ring.capacity)
    return stretch.before[stretch.count]


cdef inline size_t _find_node(const Stretch* stretch, double target) noexcept nogil:
    cdef size_t half, first = 0, count = stretch.count
    while count > 1:
        half = count // 2
        first += half * (stretch.before[first + half] <= target)
        count -= half
    return first


cdef inline uint32_t _find_child(const Stretch* stretch, int level, size_t first,
                                 double* target) noexcept nogil:
    """Never one with no mass, even if rounding put the target past all that have some."""
    cdef double mass, passed = 0, chosen_passed = 0
    cdef size_t child, chosen = first
    cdef bint reached
    for child in range(first, first + FAN):
        mass = _mass(stretch, level, child)
        reached = (mass > 0) & (passed <= target[0])
        chosen, chosen_passed = child if reached else chosen, passed if reached else chosen_passed
        passed += mass
    target[0] -= chosen_passed
    return chosen


cdef inline void _descend(const Stretch* stretch, double* targets, uint32_t* out,
                          size_t count) noexcept nogil:
    cdef uint8_t[TOGETHER] levels
    cdef size_t index, found
    cdef int level, top = 0
    for index in range(count):
        found = _find_node(stretch, targets[index])
        targets[index] -= stretch.before[found]
        out[index], levels[index] = stretch.nodes[found], stretch.levels[found]
        top = max(top, <int>levels[index])
    for level in reversed(range(top)):
        for index in range(count):
            if levels[index] <= level:
                continue
            out[index] = _find_child(stretch, level, <size_t>out[index] * FAN, targets + index)
            if level > 1:
                prefetch(stretch.sums[level - 1] + <size_t>out[index] * FAN)
            elif level == 1 and stretch.masses != NULL:
                prefetch(stretch.masses + <size_t>out[index] * FAN)


cdef inline void draw_from(const Stretch* stretch, const Ring* ring, Stream* stream, uint32_t* out,
                           double* targets, size_t count) noexcept nogil:
    """It must have mass."""
    cdef double total = stretch.before[stretch.count]
    cdef size_t index, done = 0
    for index in range(count):
        targets[index] = (<double>next_below(stream, <uint32_t>total) if stretch.masses == NULL
                          else next_fraction(stream) * total)
    while done < count:
        _descend(stretch, targets + done, out + done, min(count - done, <size_t>TOGETHER))
        done += TOGETHER
    for index in range(count):
        prefetch_row(ring, out[index])
