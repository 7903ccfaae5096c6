# The usual step of an environment, with half of `append_step`'s work.
#
# It serves one plain observation field. The step must go on with its episode, and must not evict
# the last row of one. Its frame then takes the slot of the frame that it evicts. Nothing reads the
# link of such a frame, so it is not written. Needs the ring's lock.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcmp, memcpy

from .append cimport give_priority
from .bounds cimport bounded
from .episodes cimport forget_row, index_row
from .lock cimport rm_order_stores
from .prefetch cimport prefetch_span
from .ring cimport (
    LINK_SHIFT,
    Header,
    NewSteps,
    Ring,
    Row,
    Span,
    head_position,
    link_of,
    row_at,
    rows_between,
    states_of,
)
from .slots cimport Slots, take_slot
from .tracks cimport Track
from .tree cimport has_leaves, set_mass

cdef enum:
    AHEAD = 8  # rows; the frame that is evicted there is loaded now


cdef inline bint has_plain_states(const Ring* ring) noexcept nogil:
    return ring.obs_count == 1 and ring.frames.depth == 1 and ring.frames.chunks == NULL


cdef inline bint append_usual_step(Ring* ring, const NewSteps* step, uint32_t env,
                                   uint32_t flags) noexcept nogil:
    """False, with nothing changed, if it is not usual."""
    cdef Header* header = ring.header
    cdef Track* track = ring.index.tracks + env + 1
    cdef int64_t head = header.head
    if track.open - 1 <= header.tail:
        return False
    cdef Slots* slots = ring.frames
    cdef uint32_t link = head - (track.open - 1), position = head_position(ring)
    cdef uint32_t earlier = rows_between(ring, link, position)
    cdef Row* before = row_at(ring, earlier)
    cdef Row* row = row_at(ring, position)
    cdef uint32_t next_state, state = bounded(states_of(before, 0)[1], slots.mapped)
    cdef size_t size = slots.frame_bytes
    cdef Span* column
    cdef int index
    if memcmp(slots.contents + state * size, step.states[0], size):
        return False
    if head - header.tail < ring.capacity:
        next_state = take_slot(slots)
    elif link_of(row):
        header.tail += 1
        rm_order_stores()
        next_state = bounded(states_of(row, 0)[0], slots.mapped)
        if position + AHEAD < ring.capacity:
            prefetch_span(slots.contents + states_of(row_at(ring, position + AHEAD), 0)[0] * size,
                          min(size, <size_t>256))
        forget_row(&ring.index, position, False)
    else:
        return False

    before.bits |= link << LINK_SHIFT
    index_row(&ring.index, ring.index.places[earlier].episode, position)
    row[0] = Row(flags, step.rewards[0])
    states_of(row, 0)[0], states_of(row, 0)[1] = state, next_state
    memcpy(slots.contents + next_state * size, step.next_states[0], size)
    for index in range(ring.column_count):
        column = ring.columns + index
        memcpy(<char*>row + column.offset, step.columns[index], column.size)
    if has_leaves(&ring.tree):
        set_mass(&ring.tree, position, give_priority(ring, position, step, 0))
    rm_order_stores()
    header.head = head + 1
    rm_order_stores()
    track.open = 0 if flags else head + 1
    return True
