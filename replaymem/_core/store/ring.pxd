# The ring of rows. A row is live while tail <= id < head, and lies at id % capacity.
#
# Its record is a Row, then the slots of its state and next state for each observation field,
# its columns and any priority. A row links forward to the next step of its episode, whose state is
# its next state; the later row outlives it, so a link never dangles. Needs the lock throughout.

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from .bounds cimport bounded
from .episodes cimport SILENT_RESET, WHOLE_EPISODES, Episode, Index, episode_of, track_of
from .lock cimport Lock
from .prefetch cimport drops_prefetches, prefetch, touch
from .region cimport Backing
from .slots cimport Slots
from .tree cimport Tree

cdef enum:
    MAX_FIELDS = 256  # of observations, and as many columns; such arrays lie on the stack
    JOURNAL_LISTS = 256
    NO_ROW = -1
    GROUP_ROWS = 1024  # the most that a writer begins before it advances `head`
    # Row.bits: two flags, and above them how many rows on the next step lies (0: none).
    TERMINATED = 1
    TRUNCATED = 2
    LINK_SHIFT = 2

ctypedef const char* Bytes

cdef struct Row:
    uint32_t bits
    float reward

# What a row held before the overwrite that is under way. The bytes lie in `Ring.undo_bytes`.
cdef struct Undo:
    int64_t row  # 1 + its position, or 0
    int64_t start, stop  # in its record
    float reward

# The save that is under way, if `unread` is below `stop`.
cdef struct Saving:
    int64_t first, unread, stop  # ids
    int64_t used_bytes  # of the journal
    uint32_t[JOURNAL_LISTS] newest  # each list's newest note

# How far a remote writer's rows have been stored.
cdef struct Receipt:
    int64_t writer  # a random name
    int64_t next  # the writer's own id of the first row that is not
    int64_t head  # the ring's, after the last that is

# A file holds it in a section with much to spare, so a new member at its end starts as 0.
cdef struct Header:
    Lock lock
    int64_t pauses  # how many pauses are under way
    int64_t attachments  # how many times a process has opened it, which numbers their streams
    int64_t head, tail  # the next id, and the oldest live one
    int64_t stale_updates, silent_resets  # as `stats` reports them
    double max_priority, max_mass  # what new rows get: the largest so far, and its power alpha
    int64_t growths  # changes whenever a pool may have grown, or the ring needs a repair
    int64_t needs_repair  # a holder of the lock died
    int64_t known_from  # rows below this id came from format 1, which kept no environments
    int64_t has_cuts  # a row that is terminated in mid-episode is a written mask: see cuts.pxd
    int64_t rewrites  # how many times a row's columns may have been overwritten
    Undo undo
    int64_t mass_changes  # how many entries the log of masses has ever had
    int64_t counted_from, drawn  # for a rate limit: the first id that counts, and the rows drawn
    uint32_t[4] sleepers  # whether any call waits: an add, a draw, or any write for a save
    Saving saving
    int64_t breaks, whole_episodes  # live episodes that a silent reset began, and `add_episode`'s
    int64_t relabelled  # rewards have been overwritten, so they may be learnt ones
    int64_t receipts  # how many the ledger has
    int64_t receiving  # 1 + the number of the receipt whose rows are being appended, or 0
    int64_t writer_lead  # its writer's ids are this much more than those rows get
    int64_t unindexed  # 1 + the first id that the index lacks, or 0: see late_index.pxd
    int64_t indexed_tail  # while it lags, the first id that it has not dropped

cdef struct Span:
    size_t offset, size

cdef struct Limit:
    double samples_per_add  # 0 if there is no limit
    double slack
    int64_t min_size

cdef struct Priority:
    double value, mass

# One process's addresses of a ring's parts.
cdef struct Ring:
    Backing* backing
    Header* header
    char* rows
    size_t stride  # of the records
    uint32_t capacity
    int64_t lap_start  # an id at position 0, which spares most adds a division
    uint32_t env_count  # 0 if only whole episodes are added
    int obs_count, column_count, pool_count
    Slots* pools  # the index's two, `frames`, their chunks, `texts`, their chunks, and `journal`
    Slots* journal
    Slots* frames  # by observation field
    Span* columns  # where each lies in a record
    size_t mask_offset  # if not 0, a float32 there stands in for TERMINATED: 0 means set
    size_t priority_offset  # if not 0, a float64 there is the priority that gave the row's mass
    Index index
    void* group  # NULL unless adds go by plain_steps.pxd; too large for a thread's stack
    Tree tree
    uint32_t* mass_log  # a circle of the positions whose masses were changed last
    uint32_t mass_log_size  # a power of two
    uint32_t* rewrite_log  # a circle of the positions whose columns were overwritten last
    uint32_t rewrite_log_size  # a power of two, or 0
    char* undo_bytes  # NULL in private memory, which no process outlives
    Limit limit
    const int64_t* unsent  # NULL, or the id from which an outbox's rows may not be evicted
    Slots* texts  # NULL unless a column is of text
    bint* is_text  # by column
    bint has_jpeg
    Receipt* ledger
    size_t ledger_size

# Steps to append, as contiguous arrays in their stored form, with frames oldest first.
cdef struct NewSteps:
    Py_ssize_t count
    Bytes[MAX_FIELDS] states
    Bytes[MAX_FIELDS] next_states
    Bytes[MAX_FIELDS] columns
    const float* rewards
    const Priority* priorities  # NULL: the largest so far

# Runs under the lock. Returns a count or an id, or else a negative refusal.
ctypedef int64_t (*Operation)(Ring* ring, void* request) noexcept nogil

cdef enum:  # refusals that any operation may meet; an operation's own lie below these
    PAUSED = -1
    NO_MEMORY = -2
    ADD_WAITS = -3
    DRAW_WAITS = -4
    SAVE_WAITS = -5
    UNSENT = -6
    REFUSED = -7


cdef inline uint32_t row_count(const Ring* ring) noexcept nogil:
    return ring.header.head - ring.header.tail


cdef inline int64_t count_rows(Ring* ring, void* unused) noexcept nogil:
    """`row_count`, as an `Operation`."""
    return row_count(ring)


cdef inline uint32_t position_of(const Ring* ring, int64_t id) noexcept nogil:
    return id % ring.capacity


cdef inline uint32_t head_position(Ring* ring) noexcept nogil:
    cdef int64_t head = ring.header.head
    if not ring.lap_start <= head < ring.lap_start + ring.capacity:
        ring.lap_start = head - position_of(ring, head)
    return head - ring.lap_start


cdef inline uint32_t advance(const Ring* ring, uint32_t position, uint32_t rows) noexcept nogil:
    position += rows
    return position - ring.capacity if position >= ring.capacity else position


cdef inline uint32_t rows_between(const Ring* ring, uint32_t earlier,
                                  uint32_t later) noexcept nogil:
    return advance(ring, later, ring.capacity - earlier)


cdef inline bint is_known(const Ring* ring, uint32_t position) noexcept nogil:
    """Whether a live row's track is that of the environment that it came from."""
    cdef int64_t tail = ring.header.tail, known_from = ring.header.known_from
    return tail >= known_from or (
        tail + rows_between(ring, position_of(ring, tail), position) >= known_from)


cdef inline bint is_open(const Ring* ring, uint32_t position) noexcept nogil:
    """Whether a live row's episode may still grow."""
    cdef const Index* index = &ring.index
    cdef int64_t last = track_of(index, episode_of(index, position)).open - 1
    return last >= ring.header.tail and (
        index.places[position_of(ring, last)].episode == index.places[position].episode)


cdef inline void count_episode(Header* header, const Episode* episode, int change) noexcept nogil:
    header.breaks += change * (episode.origin == SILENT_RESET)
    header.whole_episodes += change * (episode.track == WHOLE_EPISODES)


cdef inline void raise_ceiling(Header* header, Priority priority) noexcept nogil:
    if priority.value > header.max_priority:
        header.max_priority, header.max_mass = priority.value, priority.mass


cdef inline Py_ssize_t find_unissued(const Ring* ring, const int64_t* ids,
                                     size_t count) noexcept nogil:
    """The index of the first id that no row ever had, or -1."""
    cdef size_t index
    for index in range(count):
        if not 0 <= ids[index] < ring.header.head:
            return index
    return -1


cdef inline Row* row_at(const Ring* ring, uint32_t position) noexcept nogil:
    return <Row*>(ring.rows + bounded(position, ring.capacity) * ring.stride)


cdef inline void keep_priority(Ring* ring, uint32_t position, double value) noexcept nogil:
    if ring.priority_offset:
        memcpy(<char*>row_at(ring, position) + ring.priority_offset, &value, sizeof(value))


cdef inline double kept_priority(const Ring* ring, const Row* row) noexcept nogil:
    """NaN if rows have no room for it."""
    cdef double value = NAN
    if ring.priority_offset:
        memcpy(&value, <const char*>row + ring.priority_offset, sizeof(value))
    return value


cdef inline void prefetch_row(const Ring* ring, uint32_t position) noexcept nogil:
    cdef const char* record = <const char*>row_at(ring, position)
    prefetch(record)
    prefetch(record + min(ring.stride, <size_t>64) - 1)


cdef inline void touch_rows(const Ring* ring, const uint32_t* positions,
                            size_t count) noexcept nogil:
    cdef const char* rows = ring.rows
    cdef size_t index, stride = ring.stride, last = min(stride, <size_t>64) - 1
    for index in range(count if drops_prefetches() else 0):
        touch(rows + positions[index] * stride)
        touch(rows + positions[index] * stride + last)


cdef inline uint32_t* states_of(const Row* row, int field) noexcept nogil:
    """The slots of a row's state and next state."""
    return <uint32_t*>(row + 1) + 2 * field


cdef inline uint32_t text_of(const Ring* ring, uint32_t position, int column) noexcept nogil:
    """The slot of a row's text."""
    cdef uint32_t slot = 0
    memcpy(&slot, <const char*>row_at(ring, position) + ring.columns[column].offset, sizeof(slot))
    return slot


cdef inline uint32_t link_of(const Row* row) noexcept nogil:
    return row.bits >> LINK_SHIFT


cdef inline float* mask_of(const Ring* ring, const Row* row) noexcept nogil:
    """Only the rows of a `ReplayMemory` have one."""
    return <float*>(<char*>row + ring.mask_offset)


cdef inline uint8_t is_terminated(const Ring* ring, const Row* row) noexcept nogil:
    return mask_of(ring, row)[0] == 0 if ring.mask_offset else row.bits & TERMINATED


cdef inline uint8_t is_truncated(const Row* row) noexcept nogil:
    return row.bits & TRUNCATED != 0


cdef inline uint32_t window_link(const Ring* ring, const Row* row) noexcept nogil:
    """The link that an n-step sum follows. A row may be terminated in mid-episode."""
    return 0 if is_terminated(ring, row) else link_of(row)
