"""Draws rows and windows of rows, uniformly or by priority."""

from libc.float cimport FLT_MIN
from libc.math cimport INFINITY, pow, powf
from libc.stdint cimport uint32_t
from libc.stdlib cimport free, malloc

from .draw cimport Stream, next_below, next_fraction
from .engine cimport NO_MEMORY
from .gather cimport PADDING
from .prefetch cimport prefetch
from .ring cimport (
    Ring,
    advance,
    position_of,
    prefetch_row,
    row_at,
    row_count,
    touch_rows,
    window_link,
)
from .tree cimport find_leaves, total_mass


cdef int draw_rows(const Ring* ring, Stream* stream, uint32_t* out, double* targets,
                   size_t count) noexcept nogil:
    """Draw independently, and start loading the rows. `targets` is scratch for priorities."""
    cdef uint32_t size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef Stream local = stream[0]  # stays in registers
    cdef size_t index
    if size == 0:
        return EMPTY
    if ring.tree.height == 0:
        for index in range(count):
            out[index] = advance(ring, tail, next_below(&local, size))
            prefetch_row(ring, out[index])
    elif total_mass(&ring.tree) == 0:
        return NO_MASS
    else:
        for index in range(count):
            targets[index] = next_fraction(&local) * total_mass(&ring.tree)
        find_leaves(&ring.tree, targets, out, count)
        for index in range(count):
            prefetch_row(ring, out[index])
    touch_rows(ring, out, count)
    stream[0] = local
    return 0


cdef void weigh(const Ring* ring, const uint32_t* positions, double beta, float* out,
                size_t count) noexcept nogil:
    """(N P)^-beta over the batch's largest, in which N and the total mass cancel."""
    cdef size_t index
    cdef double ratio, least = INFINITY
    if ring.tree.height == 0 or beta == 0:
        for index in range(count):
            out[index] = 1
        return
    for index in range(count):
        least = min(least, ring.tree.levels[0][positions[index]])
    for index in range(count):
        ratio = least / ring.tree.levels[0][positions[index]]
        out[index] = powf(ratio, beta) if ratio > FLT_MIN else <float>pow(ratio, beta)


cdef size_t _follow(const Ring* ring, Windows* windows, size_t count) noexcept nogil:
    """Walk the first `count` pending windows from their starts, all a step at a time.

    Returns how many met the end of their chain; they are left first in `pending`.
    """
    cdef size_t length = windows.length, broken = 0, step, index
    cdef uint32_t* window
    cdef uint32_t link
    for index in range(count):
        windows.positions[windows.pending[index] * length] = windows.starts[index]
    for step in range(1, length):
        if broken == count and not windows.pad:
            break
        for index in range(count):
            window = windows.positions + windows.pending[index] * length
            link = 0
            if window[step - 1] != PADDING:
                link = window_link(ring, row_at(ring, window[step - 1]))
                broken += link == 0
            if link:
                window[step] = advance(ring, window[step - 1], link)
                prefetch(row_at(ring, window[step]))
            else:
                window[step] = PADDING
    if broken == count:
        return count
    broken = 0
    for index in range(count):
        if windows.positions[(windows.pending[index] + 1) * length - 1] == PADDING:
            windows.pending[broken] = windows.pending[index]
            broken += 1
    return broken


cdef uint32_t _list_starts(const Ring* ring, size_t length, uint32_t* out) noexcept nogil:
    """List every row that starts a whole window and can be drawn. O(rows)."""
    cdef uint32_t size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef uint32_t age, link, position, found = 0
    for age in reversed(range(size)):  # first, how many steps each row's chain has left
        link = window_link(ring, row_at(ring, advance(ring, tail, age)))
        out[age] = 1 + (out[age + link] if link else 0)
    for age in range(size):
        position = advance(ring, tail, age)
        if out[age] >= length and (ring.tree.height == 0 or ring.tree.levels[0][position] > 0):
            out[found] = position
            found += 1
    return found


cdef int _draw_by_mass(const Ring* ring, Stream* stream, const uint32_t* listed, uint32_t found,
                       uint32_t* out, size_t count) noexcept nogil:
    cdef double* cumulative = <double*>malloc(found * sizeof(double))
    cdef double target, total = 0
    cdef size_t index, low, high, middle
    if cumulative == NULL:
        return NO_MEMORY
    for index in range(found):
        total += ring.tree.levels[0][listed[index]]
        cumulative[index] = total
    for index in range(count):
        target, low, high = next_fraction(stream) * total, 0, found - 1
        while low < high:
            middle = (low + high) // 2
            if cumulative[middle] > target:
                high = middle
            else:
                low = middle + 1
        out[index] = listed[low]
    free(cumulative)
    return 0


cdef int _draw_listed(const Ring* ring, Stream* stream, size_t length, uint32_t* out,
                      size_t count) noexcept nogil:
    cdef uint32_t* listed = <uint32_t*>malloc(row_count(ring) * sizeof(uint32_t))
    if listed == NULL:
        return NO_MEMORY
    cdef uint32_t found = _list_starts(ring, length, listed)
    cdef int status = 0
    cdef size_t index
    if found == 0:
        status = NO_WINDOW
    elif ring.tree.height:
        status = _draw_by_mass(ring, stream, listed, found, out, count)
    else:
        for index in range(count):
            out[index] = listed[next_below(stream, found)]
    free(listed)
    return status


cdef int draw_windows(const Ring* ring, Stream* stream, Windows* windows) noexcept nogil:
    """Draw windows that lie inside one chain, or with `pad` any at all.

    Starts are drawn from all rows and rejected, which costs nothing that grows with the ring.
    Once that has cost as much as a scan would, the rest are drawn from a list of good starts.
    Both give the same distribution. A refusal leaves the stream as it was.
    """
    cdef Stream local = stream[0]
    cdef size_t index, steps_walked = 0, pending = windows.count
    cdef int status
    for index in range(pending):
        windows.pending[index] = index
    while True:
        if steps_walked <= row_count(ring):
            status = draw_rows(ring, &local, windows.starts, windows.targets, pending)
        else:
            status = _draw_listed(ring, &local, windows.length, windows.starts, pending)
        if status:
            return status
        steps_walked += pending * windows.length
        pending = _follow(ring, windows, pending)
        if pending == 0 or windows.pad:
            break
    for index in range(windows.count):
        windows.starts[index] = windows.positions[index * windows.length]
    stream[0] = local
    return 0


cdef int window_mass(const Ring* ring, size_t length, double* out) noexcept nogil:
    """The total that windows are drawn from: of their masses, or else their number."""
    if length <= 1:
        out[0] = total_mass(&ring.tree) if ring.tree.height else row_count(ring)
        return 0
    cdef uint32_t* listed = <uint32_t*>malloc((row_count(ring) + <size_t>1) * sizeof(uint32_t))
    if listed == NULL:
        return NO_MEMORY
    cdef uint32_t index
    out[0] = 0
    for index in range(_list_starts(ring, length, listed)):
        out[0] += ring.tree.levels[0][listed[index]] if ring.tree.height else 1
    free(listed)
    return 0
