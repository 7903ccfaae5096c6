# The ring of rows. A row is live while tail <= id < head, and lies at id % capacity.
#
# Its record is a Row, then the slots of its state and next state for each key, then its
# columns. A row links forward to the next step of its chain, whose state is its next
# state; the later row outlives it, so a link never dangles. Needs the lock throughout.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from .bounds cimport bounded
from .lock cimport Lock
from .prefetch cimport drops_prefetches, prefetch, touch
from .region cimport Backing
from .slots cimport Slots
from .tree cimport Tree

cdef enum:
    MAX_FIELDS = 256  # keys, and columns; arrays of this length lie on the stack
    MAX_DEPTH = 1024
    NO_ROW = -1
    # Row.bits: two flags, and above them how many rows on the next step lies (0: none).
    TERMINATED = 1
    TRUNCATED = 2
    LINK_SHIFT = 2

ctypedef const char* Bytes

cdef struct Row:
    uint32_t bits
    float reward

cdef struct Header:
    Lock lock
    Lock gate  # held for a pause, if other processes share the ring
    int64_t pauses, attachments
    int64_t head, tail
    int64_t stale_updates, silent_resets
    double max_priority, max_mass

cdef struct Span:
    size_t offset, size

cdef struct Ring:
    Backing* backing
    Header* header
    char* rows
    size_t stride
    uint32_t capacity
    int key_count, column_count
    int pool_count  # `keys` goes on past `key_count`, with the chunks of compressed ones
    Slots* keys
    Span* columns
    size_t mask_offset  # if not 0, a float32 there stands in for TERMINATED: 0 means set
    uint32_t lane_count
    int64_t* lanes  # 1 + the id that ends each lane's open chain, or 0
    Tree tree

# Steps to append, as contiguous arrays in their stored form, with frames oldest first.
cdef struct Steps:
    Py_ssize_t count
    Bytes[MAX_FIELDS] states
    Bytes[MAX_FIELDS] next_states
    Bytes[MAX_FIELDS] columns
    const float* rewards

cdef void append_to_lane(Ring* ring, const Steps* steps, Py_ssize_t index, uint32_t lane,
                         uint32_t flags) noexcept nogil
cdef Py_ssize_t append_episode(Ring* ring, Steps* steps, uint32_t last_flags) noexcept nogil
cdef void clear_ring(Ring* ring) noexcept nogil
cdef void refresh_tree(Ring* ring) noexcept nogil


cdef inline uint32_t row_count(const Ring* ring) noexcept nogil:
    return ring.header.head - ring.header.tail


cdef inline uint32_t position_of(const Ring* ring, int64_t id) noexcept nogil:
    return id % ring.capacity


cdef inline uint32_t advance(const Ring* ring, uint32_t position, uint32_t rows) noexcept nogil:
    position += rows
    return position - ring.capacity if position >= ring.capacity else position


cdef inline uint32_t rows_between(const Ring* ring, uint32_t earlier,
                                  uint32_t later) noexcept nogil:
    return advance(ring, later, ring.capacity - earlier)


cdef inline Row* row_at(const Ring* ring, uint32_t position) noexcept nogil:
    return <Row*>(ring.rows + bounded(position, ring.capacity) * ring.stride)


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


cdef inline uint32_t* states_of(const Row* row, int key) noexcept nogil:
    """The slots of a row's state and next state."""
    return <uint32_t*>(row + 1) + 2 * key


cdef inline uint32_t link_of(const Row* row) noexcept nogil:
    return row.bits >> LINK_SHIFT


cdef inline uint8_t is_terminated(const Ring* ring, const Row* row) noexcept nogil:
    if ring.mask_offset:
        return (<const float*>(<const char*>row + ring.mask_offset))[0] == 0
    return row.bits & TERMINATED


cdef inline uint8_t is_truncated(const Row* row) noexcept nogil:
    return row.bits & TRUNCATED != 0


cdef inline uint32_t window_link(const Ring* ring, const Row* row) noexcept nogil:
    """The link that a window follows. A written mask can terminate a row in mid-chain."""
    return 0 if is_terminated(ring, row) else link_of(row)
