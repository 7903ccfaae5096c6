# Draws as another selector does, but only in some episodes, whose rows' chances may be multiplied.
#
# Rows are drawn and rejected while that is cheap. Otherwise the listed episodes are weighed, and
# the draw is made among them alone. Both give one distribution, and neither keeps anything.

from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, malloc

from ...store.episodes cimport Episode, episode_of, steps_after, track_of
from ...store.late_index cimport catch_up_index
from ...store.prefetch cimport prefetch
from ...store.ring cimport NO_MEMORY, Ring, position_of, prefetch_row, row_count
from ...store.stream cimport Stream, next_below, next_fraction
from ...store.tracks cimport NODE_ENTRIES, Track, find_position
from .selector cimport NO_WINDOW, Selector

cdef enum:  # rejection may take this many draws, and this many more for each that passed
    FREE_DRAWS = 32
    DRAWS_A_ROW = 8
    ROWS_A_DRAW = 16  # weighing so many rows takes about as long as one draw by priority

cdef struct ByEpisode:
    Selector selector
    Selector* among  # uniform or prioritized
    const int64_t* listed  # episodes' ids, ascending
    size_t listed_count
    bint excludes  # whether the draw is among all the other episodes
    const double* weights  # at most 1, for each that is listed; or NULL
    uint32_t after  # how many live steps must follow a row
    uint32_t* drawn  # scratch, an entry a row

# The rows of one episode that may be drawn, which are its oldest.
cdef struct Run:
    const Track* track
    uint32_t ordinal, rows
    double weight


cdef inline Py_ssize_t _place_in_list(const ByEpisode* self, int64_t id) noexcept nogil:
    """Or -1."""
    cdef size_t half, low = 0, count = self.listed_count
    while count > 1:
        half = count // 2
        low += half * (self.listed[low + half] <= id)
        count -= half
    return <Py_ssize_t>low if count and self.listed[low] == id else -1


cdef inline size_t _first_above(const double* sums, size_t count, double target) noexcept nogil:
    """Or else the last."""
    cdef size_t half, low = 0
    while count > 1:
        half = count // 2
        low += half * (sums[low + half - 1] <= target)
        count -= half
    return low


cdef inline bint _passes(ByEpisode* self, const Ring* ring, uint32_t position) noexcept nogil:
    cdef Py_ssize_t place = _place_in_list(self, episode_of(&ring.index, position).first_id)
    if (place < 0) != self.excludes or steps_after(&ring.index, position) < self.after:
        return False
    return self.weights == NULL or next_fraction(self.selector.stream) < self.weights[place]


cdef inline Py_ssize_t _draw_and_reject(ByEpisode* self, Ring* ring, uint32_t* out, double* scratch,
                                        size_t count, size_t free_draws) noexcept nogil:
    """How many rows it found before it gave up, or a refusal."""
    cdef size_t index, wanted, draws = 0, found = 0
    cdef int status
    while found < count and draws <= free_draws + DRAWS_A_ROW * found:
        wanted = count - found if draws else min(count, <size_t>2 * FREE_DRAWS)
        status = self.among.choose(self.among, ring, self.drawn, scratch, wanted)
        if status:
            return status
        draws += wanted
        for index in range(wanted):
            prefetch(ring.index.places + self.drawn[index])
        for index in range(wanted):
            out[found] = self.drawn[index]
            found += _passes(self, ring, self.drawn[index])
    return found


cdef inline bint _find_run(const ByEpisode* self, const Ring* ring, const Episode* episode,
                           size_t place, Run* run) noexcept nogil:
    cdef double weight = 1 if self.weights == NULL else self.weights[place]
    if episode.live <= self.after or weight == 0:
        return False
    run[0] = Run(track_of(&ring.index, episode),
                 episode.base + <uint32_t>episode.length - episode.live,
                 episode.live - self.after, weight)
    return True


cdef inline size_t _list_runs(const ByEpisode* self, const Ring* ring, Run* runs) noexcept nogil:
    """An episode whose first row is gone can only be the oldest of its track."""
    cdef int64_t id, tail = ring.header.tail
    cdef const Episode* episode
    cdef const Track* track
    cdef size_t index, count = 0
    cdef Py_ssize_t place
    cdef size_t tracks = ring.index.track_count * (self.listed[0] < tail)
    for index in range(tracks):
        track = ring.index.tracks + index
        if track.oldest != track.next:
            episode = episode_of(&ring.index,
                                 find_position(ring.index.nodes, track, track.oldest)[0])
            place = _place_in_list(self, episode.first_id)
            if place >= 0 and episode.first_id < tail and count < self.listed_count:
                count += _find_run(self, ring, episode, place, runs + count)
    for index in range(self.listed_count):
        id = self.listed[index]
        if tail <= id < ring.header.head and count < self.listed_count:
            episode = episode_of(&ring.index, position_of(ring, id))
            if episode.first_id == id:
                count += _find_run(self, ring, episode, index, runs + count)
    return count


cdef inline void _draw_evenly(Stream* stream, const Ring* ring, const Run* runs, size_t run_count,
                              double* sums, uint32_t* out, const uint32_t** noted,
                              size_t count) noexcept nogil:
    cdef double total = 0
    cdef const Run* run
    cdef size_t index
    for index in range(run_count):
        total += runs[index].weight * runs[index].rows
        sums[index] = total
    for index in range(count):
        run = runs + _first_above(sums, run_count, next_fraction(stream) * total)
        noted[index] = find_position(ring.index.nodes, run.track,
                                     run.ordinal + next_below(stream, run.rows))
    for index in range(count):
        out[index] = noted[index][0]
        prefetch_row(ring, out[index])


cdef inline int _draw_by_mass(Stream* stream, const Ring* ring, const Run* runs, size_t run_count,
                              uint32_t* out, size_t count) noexcept nogil:
    cdef size_t index, rows = 0
    cdef uint32_t step, position
    cdef const uint32_t* noted = NULL
    cdef const double* masses = ring.tree.levels[0]
    cdef Run run
    cdef double mass, total = 0
    for index in range(run_count):
        rows += runs[index].rows
    cdef double* sums = <double*>malloc(rows * (sizeof(double) + sizeof(uint32_t)))
    if sums == NULL:
        return NO_MEMORY
    cdef uint32_t* positions = <uint32_t*>(sums + rows)
    rows = 0
    for index in range(run_count):
        run = runs[index]
        for step in range(run.rows):
            if step == 0 or (run.ordinal + step) % NODE_ENTRIES == 0:
                noted = find_position(ring.index.nodes, run.track, run.ordinal + step)
            position = noted[0]
            noted += 1
            mass = masses[position] * run.weight
            total += mass
            sums[rows], positions[rows] = total, position
            rows += mass > 0
    for index in range(count if rows else 0):
        out[index] = positions[_first_above(sums, rows, next_fraction(stream) * total)]
        prefetch_row(ring, out[index])
    free(sums)
    return 0 if rows else NO_WINDOW


cdef inline size_t _draws_worth_trying(const Ring* ring, const Run* runs, size_t run_count,
                                       size_t count) noexcept nogil:
    """Those that cost as much as weighing every row, if they would probably do. Otherwise 0."""
    cdef double weighted = 0
    cdef size_t index, rows = 0
    for index in range(run_count):
        rows += runs[index].rows
        weighted += runs[index].rows * runs[index].weight
    cdef size_t draws = rows // ROWS_A_DRAW
    return draws if draws * weighted > <double>count * row_count(ring) else 0


cdef inline int _draw_among_listed(ByEpisode* self, Ring* ring, uint32_t* out, double* scratch,
                                   size_t count) noexcept nogil:
    if self.excludes or self.listed_count == 0:
        return NO_WINDOW
    cdef Run* runs = <Run*>malloc(self.listed_count * (sizeof(Run) + sizeof(double)))
    if runs == NULL:
        return NO_MEMORY
    cdef size_t draws, found = 0, run_count = _list_runs(self, ring, runs)
    cdef Stream* stream = self.selector.stream
    cdef int status = 0
    if run_count == 0:
        status = NO_WINDOW
    elif self.selector.masses == NULL:
        _draw_evenly(stream, ring, runs, run_count, <double*>(runs + self.listed_count), out,
                     <const uint32_t**>scratch, count)
    else:
        draws = _draws_worth_trying(ring, runs, run_count, count)
        if draws:
            found = max(_draw_and_reject(self, ring, out, scratch, count, draws), 0)
        if found < count:
            status = _draw_by_mass(stream, ring, runs, run_count, out + found, count - found)
    free(runs)
    return status


cdef inline int _choose(Selector* selector, Ring* ring, uint32_t* out, double* scratch,
                        size_t count) noexcept nogil:
    """NO_WINDOW may also mean that the rows outside the listed episodes are too rare to find."""
    cdef ByEpisode* self = <ByEpisode*>selector
    cdef Stream before = selector.stream[0]
    cdef Py_ssize_t found = 0
    catch_up_index(ring)
    if self.excludes or selector.masses != NULL or self.listed_count > count:
        found = _draw_and_reject(self, ring, out, scratch, count, FREE_DRAWS)
    cdef int status = min(found, 0)
    if 0 <= found < <Py_ssize_t>count:
        status = _draw_among_listed(self, ring, out + found, scratch, count - found)
    if status:
        selector.stream[0] = before
    return status


cdef inline ByEpisode by_episode(Selector* among, const int64_t* listed, size_t listed_count,
                                 bint excludes, const double* weights, uint32_t after,
                                 uint32_t* scratch) noexcept nogil:
    return ByEpisode(Selector(_choose, among.stream, among.masses), among, listed, listed_count,
                     excludes, weights, after, scratch)
