"""Recomputes all that follows from the live rows: free lists, lanes and the sum tree.

It serves a lock whose holder died, and a directory that is opened again. It trusts nothing, needs
no memory, and may itself be cut short and run again. O(capacity). Needs the ring's lock.
"""

from libc.stdint cimport int64_t, uint32_t

from .packed cimport Packed, chunks_for, packed_at
from .ring cimport (
    LINK_SHIFT,
    Ring,
    Row,
    advance,
    link_of,
    position_of,
    row_at,
    row_count,
    rows_between,
    states_of,
)
from .slots cimport Slots, link_at, release_slot
from .tree cimport MAX_MASS, refresh_range

cdef uint32_t USED = <uint32_t>1 << 31  # marks a slot, in its link; no slot number is this large


cdef inline bint _claim(Slots* slots, uint32_t slot) noexcept nogil:
    if slot >= slots.free.high_water or slots.links[slot] & USED:
        return False
    slots.links[slot] |= USED
    return True


cdef bint _claim_frame(Slots* slots, uint32_t slot) noexcept nogil:
    if not _claim(slots, slot):
        return False
    if slots.chunks == NULL:
        return True
    cdef Packed packed = packed_at(slots, slot)[0]
    for _ in range(chunks_for(slots, packed.size)):
        if not _claim(slots.chunks, packed.first_chunk):
            return False
        packed.first_chunk = link_at(slots.chunks, packed.first_chunk)
    return 0 < packed.size <= slots.frame_bytes


cdef bint _claim_state(Slots* slots, uint32_t state, bint oldest_only) noexcept nogil:
    cdef uint32_t younger
    for younger in reversed(range(slots.depth)):
        if state >= slots.free.high_water or not (
                (oldest_only and younger) or _claim_frame(slots, state)):
            return False
        state = link_at(slots, state)
    return True


cdef bint _claim_row(Ring* ring, uint32_t position, int key) noexcept nogil:
    """Mark the frames that evicting the row would free, so that each is marked exactly once."""
    cdef Slots* slots = ring.keys + key
    cdef const Row* row = row_at(ring, position)
    cdef const uint32_t* states = states_of(row, key)
    if states[1] >= slots.free.high_water or not _claim_state(
            slots, states[0], slots.depth > 1 and link_at(slots, states[1]) == states[0]):
        return False
    if link_of(row) == 0:
        return _claim_state(slots, states[1], False)
    return states_of(row_at(ring, advance(ring, position, link_of(row))), key)[0] == states[1]


cdef void _unmark(Slots* slots) noexcept nogil:
    cdef uint32_t slot
    for slot in range(slots.free.high_water if slots != NULL else 0):
        if slots.links[slot] & USED:
            slots.links[slot] &= ~USED


cdef void _free_unmarked(Slots* slots) noexcept nogil:
    cdef uint32_t slot
    if slots != NULL:
        slots.free.count = 0
        for slot in range(slots.free.high_water):
            if slots.links[slot] & USED:
                slots.links[slot] &= ~USED
            else:
                release_slot(slots, slot)


cdef bint _mend_links(Ring* ring, uint32_t tail, uint32_t size) noexcept nogil:
    """A writer links to its row before that is live, and notes it in its lane after."""
    cdef uint32_t age, lane
    cdef int64_t last
    cdef Row* row
    for age in range(size):
        row = row_at(ring, advance(ring, tail, age))
        if link_of(row) > size - age:
            return False
        if link_of(row) == size - age:
            row.bits &= (1 << LINK_SHIFT) - 1
    for lane in range(ring.lane_count):
        last = ring.lanes[lane]
        if not (ring.header.tail < last <= ring.header.head
                and row_at(ring, position_of(ring, last - 1)).bits == 0):
            ring.lanes[lane] = 0
    return True


cdef bint _mend_tree(Ring* ring, uint32_t tail, uint32_t size) noexcept nogil:
    cdef double* masses = ring.tree.levels[0]
    cdef size_t position, nodes = ring.tree.levels[ring.tree.height - 1] + 1 - masses
    for position in range(nodes):  # the leaves come first
        if position >= ring.capacity or rows_between(ring, tail, position) >= size:
            masses[position] = 0
        elif not 0 <= masses[position] <= MAX_MASS:
            return False
    refresh_range(&ring.tree, 0, ring.capacity)
    return 0 <= ring.header.max_mass <= MAX_MASS


cdef bint rebuild(Ring* ring) noexcept nogil:
    """False if the rows themselves are damaged, which no death of a writer can cause."""
    if not (0 <= ring.header.tail <= ring.header.head < <int64_t>1 << 62
            and ring.header.head - ring.header.tail <= ring.capacity):
        return False
    cdef uint32_t age, size = row_count(ring), tail = position_of(ring, ring.header.tail)
    cdef Slots* slots
    cdef int key
    if not _mend_links(ring, tail, size):
        return False
    for key in range(ring.key_count):
        slots = ring.keys + key
        _unmark(slots)
        _unmark(slots.chunks)
        for age in range(size):
            if not _claim_row(ring, advance(ring, tail, age), key):
                return False
        _free_unmarked(slots)
        _free_unmarked(slots.chunks)
    return ring.tree.height == 0 or _mend_tree(ring, tail, size)
