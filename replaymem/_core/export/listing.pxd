# Lists a block of rows in a checkpoint's order, which needs no slot numbers. Needs the ring's lock.
#
# For each row, oldest first: the frames of its state, unless an earlier live row links to it, and
# before those any that they are deltas of; then the one new frame of its next state if that is a
# shift, or else all of them.

from libc.stdint cimport int64_t, uint8_t, uint32_t

from ..store.episodes cimport SILENT_RESET, Episode, episode_of, step_of, steps_before
from ..store.late_index cimport catch_up_index
from ..store.limit cimport SAVES
from ..store.packed cimport age_at, packed_at, size_of
from ..store.prefetch cimport prefetch
from ..store.ring cimport Ring, Row, advance, link_of, position_of, row_at, states_of
from ..store.short cimport rm_copy_value
from ..store.slots cimport Slots, link_at
from ..store.states cimport oldest_frame, shares_frames, trace_state
from ..store.tree cimport has_leaves

cdef enum:  # a block ends with the row that reaches either
    BLOCK_BYTES = 1 << 22
    BLOCK_ROWS = 1 << 14  # or so many frames of one field

cdef enum:
    BYTES_AHEAD = 2048

cdef struct FrameList:
    size_t count, nbytes
    uint32_t* slots
    uint8_t* shifts  # for each row
    uint8_t* bases  # for each episode
    uint32_t* states  # NULL, or for each row the slots of its state's frames and its next state's

cdef struct Block:
    int64_t first, stop  # the id of its first row, and that after the last block's last
    bint skips  # whether live rows lie before the first block
    size_t rows, episodes, nbytes
    char* records  # copies
    double* masses
    int64_t* first_ids  # these five are of the episodes that no listed row has led to
    int64_t* steps
    uint32_t* tracks
    uint8_t* breaks
    uint8_t* resumes  # whether it goes on from a live row before the first block
    int64_t* awaited  # by track, the id that its last listed row links to; kept between blocks
    FrameList* fields


cdef inline size_t _list_frames(const Slots* slots, FrameList* listed, const uint32_t* states,
                                const Block* block, bint starts) noexcept nogil:
    """Returns their stored bytes. A row that `starts` needs the frames of its state."""
    cdef uint32_t* out = listed.slots + listed.count
    cdef uint32_t index, bases = 0, count = 0
    if slots.depth == 1 and slots.chunks == NULL and listed.states == NULL and not starts:
        out[0] = states[1]  # what the rest comes to for most rows
        listed.count += 1
        listed.nbytes += slots.frame_bytes
        return slots.frame_bytes
    for index in range(2 if listed.states != NULL else 0):
        trace_state(slots, states[index], listed.states + (2 * block.rows + index) * slots.depth)
    if starts:
        if slots.chunks != NULL:
            bases = age_at(slots, oldest_frame(slots, states[0]))
        count = bases + slots.depth
        trace_state(slots, states[0], out + bases)
        for index in reversed(range(bases)):
            out[index] = link_at(slots, out[index + 1])
    listed.bases[block.episodes] = bases  # kept only if the row has an entry among the episodes
    listed.shifts[block.rows] = shares_frames(slots, states[0], states[1])
    if listed.shifts[block.rows]:
        out[count] = states[1]
        count += 1
    else:
        trace_state(slots, states[1], out + count)
        count += slots.depth
    cdef size_t nbytes = count * slots.frame_bytes if slots.chunks == NULL else 0
    for index in range(count if slots.chunks != NULL else 0):
        nbytes += size_of(packed_at(slots, out[index])[0])
    listed.count += count
    listed.nbytes += nbytes
    return nbytes


cdef inline void list_block(const Ring* shared, Block* out) noexcept nogil:
    """From `block.first` on, which must be live and below `block.stop`."""
    cdef Ring local_ring = shared[0]  # no write can alias the local copies
    cdef Block local_block = out[0]
    cdef const Ring* ring = &local_ring
    cdef Block* block = &local_block
    cdef uint32_t position = position_of(ring, block.first)
    cdef int64_t id = block.first
    cdef const Episode* episode
    cdef const Row* row
    cdef bint starts, resumes, full = False
    cdef int field
    # A writer that waits will wait again while this block is written, so it is kept short.
    cdef size_t most_bytes = BLOCK_BYTES // (4 if ring.header.sleepers[SAVES] else 1)
    if block.skips:
        catch_up_index(shared)
    block.rows = block.episodes = block.nbytes = 0
    for field in range(ring.obs_count):
        block.fields[field].count = block.fields[field].nbytes = 0
    while not (full or id == block.stop or block.rows == BLOCK_ROWS or block.nbytes >= most_bytes):
        row, episode = row_at(ring, position), episode_of(&ring.index, position)
        prefetch(<const char*>row + BYTES_AHEAD)
        rm_copy_value(block.records + block.rows * ring.stride, <const char*>row, ring.stride)
        if has_leaves(&ring.tree):
            block.masses[block.rows] = ring.tree.levels[0][position]
        starts = block.awaited[episode.track] != id
        resumes = starts and block.skips and steps_before(&ring.index, position) != 0
        block.awaited[episode.track] = id + link_of(row)
        for field in range(ring.obs_count):
            block.nbytes += _list_frames(ring.frames + field, block.fields + field,
                                         states_of(row, field), block, starts and not resumes)
            full |= block.fields[field].count >= BLOCK_ROWS
        if starts:
            block.first_ids[block.episodes] = episode.first_id
            block.steps[block.episodes] = step_of(&ring.index, position)
            block.tracks[block.episodes] = episode.track
            block.breaks[block.episodes] = episode.origin == SILENT_RESET
            block.resumes[block.episodes] = resumes
            block.episodes += 1
        block.rows += 1
        block.nbytes += ring.stride
        id, position = id + 1, advance(ring, position, 1)
    out[0] = local_block
