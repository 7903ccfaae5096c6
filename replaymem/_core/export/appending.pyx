"""Appends blocks to an engine that nobody else is using. It trusts nothing in them."""

cimport cython
cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from ..store.append cimport evict_oldest
from ..store.codec cimport OLDEST_AGE, decoding_bytes, padded
from ..store.engine cimport Engine
from ..store.episodes cimport (
    SILENT_RESET,
    Episode,
    episode_at,
    episode_of,
    index_row,
    start_episode,
)
from ..store.jpegs cimport Jpeg, jpeg_at
from ..store.late_index cimport catch_up_index
from ..store.packed cimport age_at
from ..store.repair cimport reindex
from ..store.ring cimport (
    LINK_SHIFT,
    MAX_FIELDS,
    NO_ROW,
    TERMINATED,
    TRUNCATED,
    Ring,
    Row,
    count_episode,
    head_position,
    keep_priority,
    position_of,
    row_at,
    row_count,
    rows_between,
    states_of,
)
from ..store.room cimport make_room_for_steps
from ..store.slots cimport Slots
from ..store.states cimport store_frame, store_state
from ..store.tracks cimport Track, find_position
from ..store.tree cimport MAX_MASS, has_leaves, mass_of, priority_of
from ..values.shapes cimport data
from .feeds cimport Feed, decode_next, store_next

import numpy as np

cnp.import_array()

LARGEST_MASS = MAX_MASS

# The episode that is under way on a track.
cdef struct Strand:
    int64_t awaited  # the id that its last row links to, or 0 once it has ended
    int64_t last  # the id of its last row in the ring, or NO_ROW
    int64_t first_id, step
    uint32_t origin
    uint32_t in_bucket  # 1 + the next track whose awaited id is in the same bucket, or 0
    int* ages  # for each field, that of its newest frame
    char* states  # whole, if frames are stored anew

# What a block has, but for its frames. What it may lack is then NULL.
cdef struct Members:
    size_t rows, episodes
    const uint32_t* links
    const uint8_t* terminated
    const uint8_t* truncated
    const float* rewards
    const double* masses
    const double* priorities
    const int64_t* first_ids
    const int64_t* steps
    const uint32_t* tracks
    const uint8_t* breaks
    const uint8_t* resumes
    (const char*)[MAX_FIELDS] columns


cdef const void* _member(dict block, str name, dtype, size_t count, bint needed) except? NULL:
    cdef cnp.ndarray array = block[name] if needed else block.get(name)
    if array is None and not needed:
        return NULL
    if array is None or not (cnp.PyArray_ISCARRAY_RO(array) and array.dtype == dtype
                             and <size_t>cnp.PyArray_SIZE(array) == count):
        raise ValueError(f"{name} does not fit the block's rows")
    return data(array)


@cython.final
@cython.auto_pickle(False)
cdef class Appender:
    """For the rows from the id `first` up to `head`, of a buffer whose oldest is `tail`.

    Those that the engine has no room for are dropped. Frames are stored as they come, unless rows
    are dropped or `recodes`: then they are decoded and stored anew. JPEG frames are never decoded.
    """

    cdef Engine _engine
    cdef Ring* _ring
    cdef int64_t _first, _id, _kept_from, _stop
    cdef bint _recodes
    cdef double _alpha, _saved_alpha, _largest
    cdef size_t _episode, _mask, _state_bytes
    cdef size_t _spare_steps  # room is made for small rows in advance; 1 less than a power of two
    cdef list _arrays, _free_tracks
    cdef dict _kept_jpegs  # by the address of a strand's state, the bytes that it points to
    cdef Strand* _strands
    cdef uint32_t* _buckets  # by the low bits of an awaited id, 1 + a track that awaits one
    cdef Feed* _feeds
    cdef char* _next_state
    cdef Members _block
    cdef readonly bint terminates_in_mid_episode

    def __cinit__(self, Engine engine not None, int64_t tail, int64_t first, int64_t head,
                  bint recodes, saved_alpha, double largest_priority):
        cdef Ring* ring = &engine.ring
        cdef size_t tracks = ring.index.track_count
        self._engine, self._ring, self._arrays = engine, ring, []
        self._first = self._id = first
        self._stop, self._kept_from = head, max(tail, head - ring.capacity)
        if not (0 <= tail <= first <= head < <int64_t>1 << 62 and ring.header.head <= first
                and (first == tail or (first == ring.header.head and ring.header.tail <= tail))):
            raise ValueError(f"the first id is {first}, where {ring.header.head} comes next")
        self._recodes = recodes or self._kept_from > tail
        if self._recodes and first > tail:
            raise ValueError("later rows need the capacity and the compression of the earlier")
        catch_up_index(ring)
        while row_count(ring) and ring.header.tail < tail:
            evict_oldest(ring)
        if not row_count(ring):
            ring.header.head = ring.header.tail = self._kept_from
        self._alpha, self._largest = engine.alpha or 0, largest_priority
        self._saved_alpha = saved_alpha or 0
        self._mask = (1 << (<object>tracks).bit_length()) - 1
        self._buckets = <uint32_t*>self._zeros((self._mask + 1) * sizeof(uint32_t))
        self._strands = <Strand*>self._zeros(tracks * sizeof(Strand))
        self._feeds = <Feed*>self._zeros(ring.obs_count * sizeof(Feed))
        self._free_tracks, self._kept_jpegs = None, {}
        is_small = sum([c.depth * c.frame_bytes for c in engine.obs_columns]) <= 4096
        self._spare_steps = 63 if is_small else 0
        self._state_bytes = sum([ring.frames[field].depth * ring.frames[field].frame_bytes
                                 for field in range(ring.obs_count)])
        if self._recodes:
            self._next_state = <char*>self._zeros(self._state_bytes)

    cdef void* _zeros(self, size_t size) except NULL:
        self._arrays.append(np.zeros(size // 8 + 1, np.int64))
        return data(self._arrays[-1])

    def append(self, dict block not None):
        cdef size_t index, track
        cdef Strand* strand
        block = dict(block)  # which keeps its arrays alive
        self._open(block)
        for index in range(self._block.rows):
            if index & self._spare_steps == 0:
                self._make_room(1)
            track = self._claim(self._id)
            track = track - 1 if track else self._begin_episode()
            strand = self._strands + track
            self._take_row(index, track, strand)
            strand.step += 1
            self._await(track, self._block.links[index])
            self._id += 1

    def finish(self):
        """Call it once the counters are restored."""
        cdef Ring* ring = self._ring
        if self._id != self._stop:
            raise ValueError("it has fewer rows than it claims")
        if ring.header.known_from > ring.header.tail and not reindex(ring):
            raise ValueError("its episodes do not fit its rows")

    cdef int _open(self, dict block) except -1:
        cdef Members* members = &self._block
        cdef size_t rows = len(block["next"]), episodes = len(block["episode_first"])
        cdef int number
        if <int64_t>rows > self._stop - self._id:
            raise ValueError("it has more rows than it claims")
        members.rows, members.episodes, self._episode = rows, episodes, 0
        members.links = <const uint32_t*>_member(block, "next", np.uint32, rows, True)
        members.terminated = <const uint8_t*>_member(block, "terminated", bool, rows, True)
        members.truncated = <const uint8_t*>_member(block, "truncated", bool, rows, True)
        members.rewards = <const float*>_member(block, "reward", np.float32, rows, True)
        members.masses = <const double*>_member(block, "mass", np.float64, rows, False)
        members.priorities = <const double*>_member(block, "priority", np.float64, rows, False)
        members.first_ids = <const int64_t*>_member(block, "episode_first", np.int64, episodes,
                                                    True)
        members.steps = <const int64_t*>_member(block, "episode_step", np.int64, episodes, True)
        members.tracks = <const uint32_t*>_member(block, "episode_track", np.uint32, episodes,
                                                  False)
        members.breaks = <const uint8_t*>_member(block, "episode_break", bool, episodes, False)
        members.resumes = <const uint8_t*>_member(block, "episode_resumes", bool, episodes, False)
        for number in range(self._ring.column_count):
            members.columns[number] = <const char*>_member(
                block, f"column_{number}", np.uint8, rows * self._ring.columns[number].size, True)
        for number in range(self._ring.obs_count):
            self._open_feed(block, number)
        return 0

    cdef int _open_feed(self, dict block, int field) except -1:
        cdef Feed* feed = self._feeds + field
        cdef const Slots* slots = self._ring.frames + field
        cdef bint is_packed = f"packed_{field}" in block
        if is_packed != (slots.chunks != NULL) and (slots.is_jpeg or not self._recodes):
            raise ValueError("its frames are not compressed as it claims")
        name = f"packed_{field}" if is_packed else f"frames_{field}"
        feed.frame_bytes, feed.bytes_left = slots.frame_bytes, len(block[name])
        feed.most_bytes, feed.is_jpeg = slots.most_bytes, slots.is_jpeg
        feed.bytes = <const char*>_member(block, name, np.uint8, feed.bytes_left, True)
        feed.shifts = <const uint8_t*>_member(block, f"shifted_{field}", bool, self._block.rows,
                                              False)
        feed.sizes, feed.bases = NULL, NULL
        if is_packed:
            count = feed.frames_left = len(block[f"sizes_{field}"])
            feed.sizes = <const uint32_t*>_member(block, f"sizes_{field}", np.uint32, count, True)
            feed.ages = <const uint8_t*>_member(block, f"ages_{field}", np.uint8, count, True)
            feed.bases = <const uint8_t*>_member(block, f"bases_{field}", np.uint8,
                                                 self._block.episodes, False)
            if feed.scratch == NULL:
                feed.scratch = <char*>self._zeros(
                    padded(feed.frame_bytes) + decoding_bytes(feed.frame_bytes))
        return 0

    cdef inline uint32_t _claim(self, int64_t id) noexcept:
        """1 + the track that awaits this id, which then no longer does; or 0."""
        cdef uint32_t* entry = self._buckets + (id & self._mask)
        while entry[0] and self._strands[entry[0] - 1].awaited != id:
            entry = &self._strands[entry[0] - 1].in_bucket
        cdef uint32_t found = entry[0]
        if found:
            entry[0] = self._strands[found - 1].in_bucket
        return found

    cdef inline int _await(self, uint32_t track, uint32_t link) except -1:
        cdef Strand* strand = self._strands + track
        strand.awaited = self._id + link if link else 0
        if not link:
            if self._free_tracks is not None:
                self._free_tracks.append(track)
            return 0
        if strand.awaited >= self._stop or self._claim(strand.awaited):
            raise ValueError(f"row {self._id - self._first} links to a row that cannot follow it")
        cdef uint32_t* bucket = self._buckets + (strand.awaited & self._mask)
        strand.in_bucket, bucket[0] = bucket[0], track + 1
        return 0

    cdef int64_t _begin_episode(self) except -1:
        """From the block's next entry. Returns its track."""
        cdef const Members* block = &self._block
        cdef size_t entry = self._episode
        if entry == block.episodes:
            raise ValueError("its episodes do not fit its rows")
        cdef uint32_t track = self._any_track() if block.tracks == NULL else block.tracks[entry]
        cdef int64_t first_id = block.first_ids[entry], step = block.steps[entry]
        if (track >= self._ring.index.track_count or self._strands[track].awaited
                or not 0 <= step <= self._id or not 0 <= first_id <= self._id - step):
            raise ValueError("its episodes do not fit its rows")
        cdef Strand* strand = self._strands + track
        strand.first_id, strand.step, strand.last = first_id, step, NO_ROW
        strand.origin = SILENT_RESET if block.breaks != NULL and block.breaks[entry] else 0
        if strand.ages == NULL:
            strand.ages = <int*>self._zeros(self._ring.obs_count * sizeof(int))
            strand.states = <char*>self._zeros(self._state_bytes) if self._recodes else NULL
        if block.resumes != NULL and block.resumes[entry]:
            self._resume(track, strand)
        self._episode += 1
        return track

    cdef int64_t _any_track(self) except -1:
        """For rows whose environments are unknown."""
        if self._free_tracks is None:
            self._free_tracks = list(range(self._ring.index.track_count))
        if not self._free_tracks:
            raise ValueError("more episodes overlap than it has environments")
        return self._free_tracks.pop()

    cdef int _resume(self, uint32_t number, Strand* strand) except -1:
        """Take up the episode of the track's newest row, which came before these blocks."""
        cdef Ring* ring = self._ring
        cdef const Track* track = ring.index.tracks + number
        if self._recodes or track.next == track.oldest:
            raise ValueError("its episodes do not fit its rows")
        cdef uint32_t last = find_position(ring.index.nodes, track, track.next - 1)[0]
        cdef const Episode* episode = episode_of(&ring.index, last)
        cdef int field
        if episode.first_id != strand.first_id or episode.length != strand.step:
            raise ValueError("its episodes do not fit its rows")
        strand.last = ring.header.tail + rows_between(
            ring, position_of(ring, ring.header.tail), last)
        strand.awaited = self._id
        for field in range(ring.obs_count):
            if ring.frames[field].chunks != NULL:
                strand.ages[field] = age_at(ring.frames + field,
                                            states_of(row_at(ring, last), field)[1])
        return 0

    cdef inline int _take_row(self, size_t index, uint32_t track, Strand* strand) except -1:
        cdef Ring* ring = self._ring
        cdef bint starts = strand.awaited == 0
        cdef uint32_t position, earlier, slot
        cdef Row* row = NULL
        cdef Row* before = NULL
        cdef int field
        if self._id >= self._kept_from:
            position = head_position(ring)
            row = row_at(ring, position)
            if strand.last != NO_ROW:
                earlier = rows_between(ring, self._id - strand.last, position)
                before, slot = row_at(ring, earlier), ring.index.places[earlier].episode
        cdef char* state = strand.states
        for field in range(ring.obs_count):
            self._feeds[field].age = -1 if starts else strand.ages[field]
            if self._recodes:
                self._recode(field, index, starts, state, before, row)
                state += ring.frames[field].depth * ring.frames[field].frame_bytes
            else:
                self._store(field, index, track, before, row)
            strand.ages[field] = self._feeds[field].age
        if row == NULL:
            return 0
        self._fill(index, position, row)
        if before != NULL:
            before.bits |= <uint32_t>(self._id - strand.last) << LINK_SHIFT
            self.terminates_in_mid_episode |= before.bits & TERMINATED
        else:
            slot = start_episode(&ring.index, track, strand.first_id, strand.origin)
            episode_at(&ring.index, slot).length = strand.step
            episode_at(&ring.index, slot).base -= <uint32_t>strand.step
            count_episode(ring.header, episode_at(&ring.index, slot), 1)
        index_row(&ring.index, slot, position)
        strand.last, ring.header.head = self._id, self._id + 1
        return 0

    cdef int _make_room(self, size_t steps) except -1:
        if not make_room_for_steps(self._ring, steps + self._spare_steps):
            raise self._engine.region.shortage("there is no room for the buffer's states")
        return 0

    cdef inline size_t _bases(self, const Feed* feed) noexcept:
        return 0 if feed.bases == NULL else feed.bases[self._episode - 1]

    cdef inline int _store(self, int field, size_t index, uint32_t track, const Row* before,
                           Row* row) except -1:
        cdef Feed* feed = self._feeds + field
        cdef Slots* slots = self._ring.frames + field
        cdef const Track* rows = self._ring.index.tracks + track
        cdef uint32_t newest = 0 if before == NULL else states_of(before, field)[1]
        cdef size_t bases = 0 if before != NULL else self._bases(feed)
        if bases:
            if bases > OLDEST_AGE or rows.next != rows.oldest:  # the pool has room for no more
                raise ValueError("its compressed frames do not follow from one another")
            self._make_room(bases + 1)
        if before == NULL:
            store_next(feed, slots, &newest, bases + 1)
            if feed.age != <int>bases:
                raise ValueError("its compressed frames do not follow from one another")
            store_next(feed, slots, &newest, slots.depth - 1)
        states_of(row, field)[0] = newest
        store_next(feed, slots, &newest,
                   1 if feed.shifts != NULL and feed.shifts[index] else slots.depth)
        states_of(row, field)[1] = newest
        return 0

    cdef int _recode(self, int field, size_t index, bint starts, char* state, const Row* before,
                     Row* row) except -1:
        """`state` is the episode's newest, which it moves on. `row` is NULL if that is dropped."""
        cdef Feed* feed = self._feeds + field
        cdef Slots* slots = self._ring.frames + field
        cdef size_t size = slots.frame_bytes, older = (slots.depth - 1) * size
        cdef bint is_shift = feed.shifts != NULL and feed.shifts[index]
        cdef char* following = self._next_state
        cdef uint32_t* states
        if starts:
            for _ in range(self._bases(feed)):
                decode_next(feed, state, state, 1)
            decode_next(feed, state, state, slots.depth)
        if is_shift:
            memcpy(following, state + size, older)
        decode_next(feed, following + older * is_shift, state + older,
                    1 if is_shift else slots.depth)
        if row != NULL:
            states = states_of(row, field)
            states[0] = (store_state(slots, 0, NULL, state) if before == NULL
                         else states_of(before, field)[1])
            states[1] = (store_frame(slots, states[0], state + older, following + older)
                         if is_shift else store_state(slots, states[0], state + older, following))
        memcpy(state, following, older + size)
        if slots.is_jpeg and row == NULL:
            self._keep_jpegs(state, slots.depth)
        return 0

    cdef int _keep_jpegs(self, char* state, size_t depth) except -1:
        """Point them at copies, since the row that stores them may come in a later block."""
        cdef Jpeg jpeg
        cdef bytes kept
        cdef size_t index
        cdef list copies = []
        for index in range(depth):
            jpeg = jpeg_at(state + index * sizeof(Jpeg))
            kept = jpeg.bytes[:jpeg.size]
            jpeg.bytes = kept
            memcpy(state + index * sizeof(Jpeg), &jpeg, sizeof(Jpeg))
            copies.append(kept)
        self._kept_jpegs[<size_t>state] = copies
        return 0

    cdef inline int _fill(self, size_t index, uint32_t position, Row* row) except -1:
        cdef Ring* ring = self._ring
        cdef const Members* block = &self._block
        cdef size_t size
        cdef int number
        row[0] = Row((TERMINATED if block.terminated[index] else 0)
                     | (TRUNCATED if block.truncated[index] else 0), block.rewards[index])
        for number in range(ring.column_count):
            size = ring.columns[number].size
            memcpy(<char*>row + ring.columns[number].offset, block.columns[number] + index * size,
                   size)
        if not has_leaves(&ring.tree):
            return 0
        cdef double mass = 1 if block.masses == NULL else block.masses[index]
        cdef double priority = NAN if block.priorities == NULL else block.priorities[index]
        if not 0 <= mass <= MAX_MASS:
            raise ValueError("a priority is out of range")
        if block.priorities == NULL or self._alpha != self._saved_alpha:
            priority = min(priority_of(mass, priority, self._saved_alpha, self._largest),
                           self._largest)
        if self._alpha != self._saved_alpha:
            mass = mass_of(priority, self._alpha)
        ring.tree.levels[0][position] = mass
        keep_priority(ring, position, priority)
        return 0
