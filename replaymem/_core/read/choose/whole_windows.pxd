# Draws as another selector does, but only rows that have some number of steps after them.
#
# Rows are drawn and rejected while that is cheap. If too few pass, the rest are drawn from the tree
# of those that would. Both give one distribution, and the ring and the stream alone decide between
# them, so a seed gives the same rows whether or not that tree had been built.

from libc.stdint cimport uint32_t

from ...store.cuts cimport drop_cut_windows, is_cut_within
from ...store.late_index cimport catch_up_index
from ...store.prefetch cimport prefetch
from ...store.reach cimport reach_of
from ...store.ring cimport NO_MEMORY, Ring, row_count
from ...store.starts cimport Starts, find_starts
from ...store.stream cimport Stream
from .selector cimport NO_WINDOW, Selector
from .stretch cimport Stretch, cover_newest, draw_from

cdef enum:  # rejection may take this many draws, and this many more for each that passed
    FREE_DRAWS = 32
    DRAWS_A_WINDOW = 8

# Which rows will do.
cdef struct Need:
    uint32_t after
    bint across
    bint stops_at_cuts  # whether a written mask ends a window, as its episode's end does
    uint32_t newest  # `among` must keep to these too

cdef struct WholeWindows:
    Selector selector
    Selector* among
    Need need
    Starts* kept
    uint32_t* drawn  # scratch, an entry a window
    uint32_t* pending  # likewise: the windows that still lack an anchor


cdef inline bint _starts_window(const Ring* ring, uint32_t position, Need need) noexcept nogil:
    return (reach_of(ring, position, need.across).after >= need.after
            and not (need.stops_at_cuts and is_cut_within(ring, position, need.after)))


cdef inline size_t _keep_whole(WholeWindows* windows, const Ring* ring, uint32_t* out,
                               size_t count) noexcept nogil:
    """Give the pending windows the good rows among those drawn. Returns how many still pend."""
    cdef size_t index, left = 0
    for index in range(count):
        prefetch(ring.index.places + windows.drawn[index])
    for index in range(count):
        if _starts_window(ring, windows.drawn[index], windows.need):
            out[windows.pending[index]] = windows.drawn[index]
        else:
            windows.pending[left] = windows.pending[index]
            left += 1
    return left


cdef inline int _draw_from_starts(WholeWindows* windows, Ring* ring, uint32_t* out, double* scratch,
                                  size_t count) noexcept nogil:
    cdef Starts* starts = find_starts(ring, windows.kept, windows.need.after, windows.need.across)
    cdef Stretch stretch
    while starts != NULL:
        if not cover_newest(&stretch, ring, starts, min(windows.need.newest, row_count(ring))) > 0:
            return NO_WINDOW
        draw_from(&stretch, ring, windows.selector.stream, windows.drawn, scratch, count)
        count = _keep_whole(windows, ring, out, count)
        if count == 0:
            return 0
        if not drop_cut_windows(ring, starts):
            break
    return NO_MEMORY


cdef inline int _choose(Selector* self, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    cdef WholeWindows* windows = <WholeWindows*>self
    cdef Stream before = self.stream[0]
    cdef size_t index, draws = 0, left = count
    cdef int status
    catch_up_index(ring)
    for index in range(count):
        windows.pending[index] = index
    while True:
        status = windows.among.choose(windows.among, ring, windows.drawn, scratch, left)
        if status:
            break
        draws += left
        left = _keep_whole(windows, ring, out, left)
        if left == 0:
            return 0
        if (draws > FREE_DRAWS + DRAWS_A_WINDOW * (count - left)
                or draws * (windows.need.after + <size_t>1) > row_count(ring)):
            status = _draw_from_starts(windows, ring, out, scratch, left)
            break
    if status:
        self.stream[0] = before
    return status


cdef inline WholeWindows whole_windows(Selector* among, Need need, Starts* kept, uint32_t* scratch,
                                       size_t count) noexcept nogil:
    """`need.after` is at least 1. `scratch` has two entries for each of the `count` windows."""
    cdef WholeWindows windows
    windows.selector, windows.among = Selector(_choose, among.stream, among.masses), among
    windows.need, windows.kept = need, kept
    windows.drawn, windows.pending = scratch, scratch + count
    return windows
