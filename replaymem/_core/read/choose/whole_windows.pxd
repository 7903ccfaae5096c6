# Draws as another selector does, but only rows that start `length` steps of one episode.
#
# Rows are drawn and rejected, which costs nothing that grows with the ring. Once that has cost as
# much as a scan would, the rest are drawn from a list of good rows. Both give one distribution.

from libc.stdint cimport uint32_t
from libc.stdlib cimport free, malloc

from ...store.episodes cimport steps_after
from ...store.prefetch cimport prefetch
from ...store.ring cimport NO_MEMORY, Ring, advance, position_of, row_at, row_count, window_link
from ...store.stream cimport Stream, next_below, next_fraction
from .selector cimport NO_WINDOW, Selector


cdef struct WholeWindows:
    Selector selector
    Selector* among
    size_t length
    uint32_t* drawn  # scratch, an entry a window
    uint32_t* pending  # likewise: the windows that still lack an anchor


cdef inline bint _starts_window(const Ring* ring, uint32_t position, size_t length) noexcept nogil:
    cdef uint32_t link
    if steps_after(&ring.index, position) < length - 1:
        return False
    for _ in range(length - 1 if ring.header.has_cuts else 0):
        link = window_link(ring, row_at(ring, position))
        if link == 0:
            return False
        position = advance(ring, position, link)
    return True


cdef inline uint32_t list_anchors(const Ring* ring, const double* masses, size_t length,
                                  uint32_t* out) noexcept nogil:
    """List every row that starts a whole window and can be drawn. O(rows)."""
    cdef uint32_t size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef uint32_t age, link, position, found = 0
    for age in reversed(range(size)):  # first, how many steps each row's episode has left
        link = window_link(ring, row_at(ring, advance(ring, tail, age)))
        out[age] = 1 + (out[age + link] if link else 0)
    for age in range(size):
        position = advance(ring, tail, age)
        if out[age] >= length and (masses == NULL or masses[position] > 0):
            out[found] = position
            found += 1
    return found


cdef inline int _draw_by_mass(Selector* self, const uint32_t* listed, uint32_t found,
                              uint32_t* out, size_t count) noexcept nogil:
    cdef double* cumulative = <double*>malloc(found * sizeof(double))
    cdef double target, total = 0
    cdef size_t index, low, high, middle
    if cumulative == NULL:
        return NO_MEMORY
    for index in range(found):
        total += self.masses[listed[index]]
        cumulative[index] = total
    for index in range(count):
        target, low, high = next_fraction(self.stream) * total, 0, found - 1
        while low < high:
            middle = (low + high) // 2
            if cumulative[middle] > target:
                high = middle
            else:
                low = middle + 1
        out[index] = listed[low]
    free(cumulative)
    return 0


cdef inline int _draw_listed(Selector* self, const Ring* ring, size_t length, uint32_t* out,
                             size_t count) noexcept nogil:
    cdef uint32_t* listed = <uint32_t*>malloc(row_count(ring) * sizeof(uint32_t))
    if listed == NULL:
        return NO_MEMORY
    cdef uint32_t found = list_anchors(ring, self.masses, length, listed)
    cdef int status = 0
    cdef size_t index
    if found == 0:
        status = NO_WINDOW
    elif self.masses != NULL:
        status = _draw_by_mass(self, listed, found, out, count)
    else:
        for index in range(count):
            out[index] = listed[next_below(self.stream, found)]
    free(listed)
    return status


cdef inline size_t _keep_whole(WholeWindows* windows, const Ring* ring, uint32_t* out,
                               size_t count) noexcept nogil:
    """Give the pending windows the good rows among those drawn. Returns how many still pend."""
    cdef size_t index, left = 0
    for index in range(count):
        prefetch(ring.index.places + windows.drawn[index])
    for index in range(count):
        if _starts_window(ring, windows.drawn[index], windows.length):
            out[windows.pending[index]] = windows.drawn[index]
        else:
            windows.pending[left] = windows.pending[index]
            left += 1
    return left


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef WholeWindows* windows = <WholeWindows*>self
    cdef Stream before = self.stream[0]
    cdef size_t index, steps_tried = 0
    cdef int status
    for index in range(count):
        windows.pending[index] = index
    while True:
        if steps_tried <= row_count(ring):
            status = windows.among.choose(windows.among, ring, windows.drawn, scratch, count)
        else:
            status = _draw_listed(self, ring, windows.length, windows.drawn, count)
        if status:
            self.stream[0] = before
            return status
        steps_tried += count * windows.length
        count = _keep_whole(windows, ring, out, count)
        if count == 0:
            return 0


cdef inline WholeWindows whole_windows(Selector* among, size_t length, uint32_t* scratch,
                                       size_t count) noexcept nogil:
    """`scratch` has two entries for each of the `count` windows that will be chosen."""
    return WholeWindows(Selector(_choose, among.stream, among.masses), among, length, scratch,
                        scratch + count)
