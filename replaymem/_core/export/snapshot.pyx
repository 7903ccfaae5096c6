"""Reads a ring as it was at one instant, a block of rows at a time."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ..store.codec cimport OLDEST_AGE
from ..store.engine cimport Engine
from ..store.journal cimport begin_save, mark_read, restore_noted
from ..store.ledger cimport receipt_count
from ..store.limit cimport SAVES
from ..store.packed cimport Packed, age_of, join_chunks, packed_at
from ..store.prefetch cimport prefetch
from ..store.ring cimport (
    MAX_FIELDS,
    NO_MEMORY,
    REFUSED,
    Header,
    Receipt,
    Ring,
    Row,
    is_terminated,
    is_truncated,
    kept_priority,
    link_of,
)
from ..store.short cimport rm_copy_value
from ..store.slots cimport Slots, slot_at, slots_in_use
from ..store.stream cimport Stream
from ..values.columns cimport Column
from ..values.shapes cimport data
from .listing cimport BLOCK_BYTES, BLOCK_ROWS, Block, FrameList, list_block

import numpy as np

from .contents import texts

cnp.import_array()


cdef struct Instant:
    bint guards  # whether writers go on meanwhile
    Header header
    Stream stream
    const Stream* source
    uint32_t episodes
    uint32_t* frames  # by field, like the next
    uint64_t* packed_bytes
    size_t receipts
    Receipt* ledger  # a copy, to be freed

cdef struct Reading:
    bint guards
    Block block

# Where a block's values go.
cdef struct Outputs:
    float* rewards
    double* priorities
    uint32_t* links
    uint8_t* terminated
    uint8_t* truncated
    char* columns  # one after another, like the fields in `frames`
    char* frames
    uint32_t** sizes  # by field, like the next
    uint8_t** ages


cdef int64_t _begin(Ring* ring, void* request) noexcept nogil:
    cdef Instant* instant = <Instant*>request
    cdef int field
    instant.receipts = receipt_count(ring)
    instant.ledger = <Receipt*>malloc(instant.receipts * sizeof(Receipt) + 1)
    if instant.ledger == NULL:
        return NO_MEMORY
    memcpy(instant.ledger, ring.ledger, instant.receipts * sizeof(Receipt))
    instant.header, instant.stream = ring.header[0], instant.source[0]
    instant.episodes = slots_in_use(ring.index.episodes)
    for field in range(ring.obs_count):
        instant.frames[field] = slots_in_use(ring.frames + field)
        if ring.frames[field].chunks != NULL:
            instant.packed_bytes[field] = ring.frames[field].chunks.free.filled_bytes
    if instant.guards:
        begin_save(ring)
    return 0


cdef int64_t _list(Ring* ring, void* request) noexcept nogil:
    cdef Block* block = &(<Reading*>request).block
    if block.first < ring.header.tail:
        return REFUSED
    list_block(ring, block)
    if (<Reading*>request).guards:
        restore_noted(ring, block.first, block.rows, block.records, block.masses)
    return 0


cdef int64_t _mark_read(Ring* ring, void* unread) noexcept nogil:
    mark_read(ring, (<int64_t*>unread)[0])
    return 0


cdef void _split_records(const Ring* ring, const Block* block, const Outputs* out) noexcept nogil:
    cdef const Row* row
    cdef size_t index, size, stride = ring.stride
    cdef const char* records
    cdef char* values = out.columns
    cdef int column
    for index in range(block.rows):
        row = <const Row*>(block.records + index * ring.stride)
        out.rewards[index], out.priorities[index] = row.reward, kept_priority(ring, row)
        out.links[index] = link_of(row) * (block.first + <int64_t>index + link_of(row) < block.stop)
        out.terminated[index], out.truncated[index] = is_terminated(ring, row), is_truncated(row)
    for column in range(ring.column_count):
        records, size = block.records + ring.columns[column].offset, ring.columns[column].size
        for index in range(block.rows):
            rm_copy_value(values, records + index * stride, size)
            values += size


cdef void _copy_listed(const Ring* ring, const Block* block, const Outputs* out) noexcept nogil:
    """It needs no lock, since frames never change while their rows are live."""
    cdef const FrameList* listed
    cdef const Slots* slots
    cdef char* values = out.frames
    cdef Packed packed
    cdef size_t index, slot, count, size
    cdef int field
    for field in range(ring.obs_count):
        slots, listed = ring.frames + field, block.fields + field
        index = 0
        while index < listed.count:
            prefetch(slot_at(slots, listed.slots[min(index + 8, listed.count - 1)]))
            slot, count = listed.slots[index], 1
            if slots.chunks == NULL:
                while index + count < listed.count and listed.slots[index + count] == slot + count:
                    count += 1
                size = count * slots.frame_bytes
                memcpy(values, slot_at(slots, slot), size)
            else:
                packed = packed_at(slots, slot)[0]
                size = join_chunks(slots, packed, values)
                out.sizes[field][index], out.ages[field][index] = size, age_of(packed)
            values, index = values + size, index + count


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """With `guards`, the caller must hold `engine.saving()`, and otherwise a pause.

    It begins at the id `since`, or at the oldest row. Its sizes are those of all the live rows.
    With `with_slots`, blocks also say where their frames lie. Without `resumes`, every episode
    brings its first state.
    """

    cdef readonly dict counters, random_state
    cdef readonly size_t episode_count
    cdef readonly list frame_counts, packed_bytes, slot_counts
    cdef bint _with_slots
    cdef Engine _engine
    cdef Reading _reading
    cdef Outputs _out
    cdef dict _arrays

    def __cinit__(self, Engine engine not None, bint guards, int64_t since=0,
                  bint with_slots=False, bint resumes=True):
        cdef uint32_t[MAX_FIELDS] frames
        cdef uint64_t[MAX_FIELDS] packed_bytes
        cdef Instant instant
        cdef int field, fields = engine.ring.obs_count
        self._engine, self._arrays, self._with_slots = engine, {}, with_slots
        self._allocate()
        instant.guards, instant.source = guards, &engine.stream
        instant.frames, instant.packed_bytes = frames, packed_bytes
        if engine.inspect(_begin, &instant, False) == NO_MEMORY:
            raise MemoryError
        writers = [[r.writer, r.next, r.head] for r in instant.ledger[:instant.receipts]]
        free(instant.ledger)
        self._reading.guards, self.episode_count = guards, instant.episodes
        self._reading.block.first = min(max(since, instant.header.tail), instant.header.head)
        self._reading.block.skips = resumes and since > instant.header.tail
        self._reading.block.stop = instant.header.head
        self.counters = engine.describe_counters(&instant.header)
        self.counters |= {"writers": writers} if writers else {}
        self.random_state = engine.describe_stream(&instant.stream)
        self.slot_counts = [engine.ring.frames[field].free.high_water for field in range(fields)]
        self.frame_counts = [frames[field] for field in range(fields)]
        self.packed_bytes = [None if engine.ring.frames[field].chunks == NULL
                             else packed_bytes[field] for field in range(fields)]

    cdef void* _new(self, str name, size_t count, dtype) except NULL:
        self._arrays[name] = np.empty(count or 1, dtype)
        return data(<cnp.ndarray>self._arrays[name])

    cdef int _allocate(self) except -1:
        cdef const Ring* ring = &self._engine.ring
        cdef Block* block = &self._reading.block
        cdef Outputs* out = &self._out
        cdef size_t rows = min(<size_t>ring.capacity, <size_t>BLOCK_ROWS,
                               BLOCK_BYTES // ring.stride + 1)
        cdef size_t most, frames, last_row_bytes = 0, all_bytes = 0
        cdef int field
        block.records = <char*>self._new("records", rows * ring.stride, np.uint8)
        block.masses = <double*>self._new("mass", rows, np.float64)
        block.first_ids = <int64_t*>self._new("episode_first", rows, np.int64)
        block.steps = <int64_t*>self._new("episode_step", rows, np.int64)
        block.tracks = <uint32_t*>self._new("episode_track", rows, np.uint32)
        block.breaks = <uint8_t*>self._new("episode_break", rows, bool)
        block.resumes = <uint8_t*>self._new("episode_resumes", rows, bool)
        block.awaited = <int64_t*>self._new("awaited", ring.index.track_count, np.int64)
        self._arrays["awaited"].fill(-1)
        out.rewards = <float*>self._new("reward", rows, np.float32)
        out.priorities = <double*>self._new("priority", rows, np.float64)
        out.links = <uint32_t*>self._new("next", rows, np.uint32)
        out.terminated = <uint8_t*>self._new("terminated", rows, bool)
        out.truncated = <uint8_t*>self._new("truncated", rows, bool)
        out.columns = <char*>self._new("columns", rows * ring.stride, np.uint8)
        block.fields = <FrameList*>self._new("lists", ring.obs_count * sizeof(FrameList), np.uint8)
        out.sizes = <uint32_t**>self._new("sizes", ring.obs_count, np.uintp)
        out.ages = <uint8_t**>self._new("ages", ring.obs_count, np.uintp)
        for field in range(ring.obs_count):
            most = 2 * ring.frames[field].depth + OLDEST_AGE * (ring.frames[field].chunks != NULL)
            frames = min(rows * most, BLOCK_ROWS + most)
            last_row_bytes += most * ring.frames[field].most_bytes
            all_bytes += frames * ring.frames[field].most_bytes
            block.fields[field].slots = <uint32_t*>self._new(f"slots_{field}", frames, np.uint32)
            block.fields[field].shifts = <uint8_t*>self._new(f"shifted_{field}", rows, bool)
            block.fields[field].bases = <uint8_t*>self._new(f"bases_{field}", rows, np.uint8)
            block.fields[field].states = NULL
            if self._with_slots:
                block.fields[field].states = <uint32_t*>self._new(
                    f"states_{field}", 2 * rows * ring.frames[field].depth, np.uint32)
            out.sizes[field] = <uint32_t*>self._new(f"sizes_{field}", frames, np.uint32)
            out.ages[field] = <uint8_t*>self._new(f"ages_{field}", frames, np.uint8)
        all_bytes = min(all_bytes, BLOCK_BYTES + last_row_bytes)
        out.frames = <char*>self._new("frames", all_bytes, np.uint8)
        return 0

    @property
    def is_awaited(self):
        """Whether a writer sleeps until more rows are read."""
        return self._engine.ring.header.sleepers[SAVES] != 0

    def renew_arrays(self):
        """Keep the last block good past the next `read`. After an error, nothing may be read."""
        awaited = self._arrays["awaited"]
        self._allocate()
        self._arrays["awaited"][:] = awaited

    def read(self):
        """The next block's values by member, good until the next call. None after the last."""
        cdef Block* block = &self._reading.block
        cdef const Ring* ring = &self._engine.ring
        if block.first == block.stop:
            return None
        if self._engine.inspect(_list, &self._reading, ring.backing.on_disk) == REFUSED:
            raise RuntimeError("rows were lost while they were being saved")
        with nogil:
            _split_records(ring, block, &self._out)
            _copy_listed(ring, block, &self._out)
        members = self._members()
        if ring.texts != NULL:
            members |= texts(self._engine, np.arange(block.first, block.first + block.rows))
        block.first += block.rows
        if self._reading.guards:
            self._engine.inspect(_mark_read, &block.first, False)
        return members

    cdef dict _members(self):
        cdef const Block* block = &self._reading.block
        cdef size_t index, start = 0
        cdef const FrameList* listed
        cdef Column column
        counts = dict.fromkeys(["reward", "next", "terminated", "truncated"], block.rows)
        counts |= dict.fromkeys(["mass", "priority"] * (self._engine.alpha is not None), block.rows)
        counts |= {name: block.episodes for name in self._arrays if name.startswith("episode_")}
        members = {}
        for index, column in enumerate(self._engine.row_columns):
            members[f"column_{index}"] = self._arrays["columns"][start:][:block.rows * column.size]
            start += block.rows * column.size
        start = 0
        for index, column in enumerate(self._engine.obs_columns):
            listed = block.fields + index
            name = "frames" if self.packed_bytes[index] is None else "packed"
            members[f"{name}_{index}"] = self._arrays["frames"][start:][:listed.nbytes]
            start += listed.nbytes
            if column.format.depth > 1:
                counts[f"shifted_{index}"] = block.rows
            if name == "packed":
                counts[f"bases_{index}"] = block.episodes
                counts[f"sizes_{index}"] = counts[f"ages_{index}"] = listed.count
            if self._with_slots:
                counts[f"slots_{index}"] = listed.count
                counts[f"states_{index}"] = 2 * block.rows * column.format.depth
        return members | {name: self._arrays[name][:count] for name, count in counts.items()}
