# A track is the rows of one environment, or those of `add_episode`, in the order that they came.
# Rows join at one end and are evicted at the other, and any is found from its ordinal in a few
# loads. Ordinals count modulo 2**32, and a repair numbers them anew.
#
# The rows' positions lie in a tree of 16 entries a node, indexed by the ordinal's digits. The
# root's entries are used in a circle, and it gains a level when they are full.
# Needs the ring's lock.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from .bounds cimport bounded
from .slots cimport Slots, release_slot, take_slot

cdef enum:
    DIGIT_BITS = 4
    NODE_ENTRIES = 16
    NODES_A_TRACK = 16  # those that are partly filled, at both ends of every level

cdef struct Track:
    int64_t open  # 1 + the id that ends its open episode, or 0
    uint32_t oldest, next  # the ordinals of its live rows
    uint32_t first_known  # the ordinal that follows its rows of unknown origin, while there are any
    uint32_t root, levels  # no level, and no root, until it has had a row
    uint32_t leaf  # the node of its newest row


cdef inline uint32_t* _entry(const Slots* nodes, uint32_t node, uint32_t ordinal,
                             uint32_t level) noexcept nogil:
    return (<uint32_t*>nodes.contents + bounded(node, nodes.mapped) * NODE_ENTRIES
            + (ordinal >> DIGIT_BITS * level) % NODE_ENTRIES)


cdef inline bint _starts_entry(uint32_t ordinal, uint32_t level) noexcept nogil:
    """Whether it is the first of the ordinals that lie under one entry at this level."""
    return ordinal & ((<uint32_t>1 << DIGIT_BITS * level) - 1) == 0


cdef inline const uint32_t* find_position(const Slots* nodes, const Track* track,
                                          uint32_t ordinal) noexcept nogil:
    """Where a live row's position is noted. Reading that is the one load that is likely to miss."""
    cdef uint32_t node = track.root, level = track.levels - 1
    while level:
        node = _entry(nodes, node, ordinal, level)[0]
        level -= 1
    return _entry(nodes, node, ordinal, 0)


cdef inline bint _take_node(Slots* nodes, uint32_t* node) noexcept nogil:
    if nodes.free.count == 0 and nodes.free.high_water == nodes.mapped:
        return False
    node[0] = take_slot(nodes)
    return True


cdef inline bint _add_level(Slots* nodes, Track* track) noexcept nogil:
    """The old root's entries belong under two of the new one's, so each of those gets them all."""
    cdef uint32_t older = track.root
    if not _take_node(nodes, &track.root):
        return False
    cdef uint32_t* newer = _entry(nodes, track.root, track.next, track.levels)
    _entry(nodes, track.root, track.oldest, track.levels)[0] = older
    if not _starts_entry(track.next, track.levels):
        if not _take_node(nodes, newer):
            return False
        memcpy(_entry(nodes, newer[0], 0, 0), _entry(nodes, older, 0, 0), nodes.slot_bytes)
    track.levels += 1
    return True


cdef inline bint _open_leaf(Slots* nodes, Track* track) noexcept nogil:
    if track.levels == 0:
        if not _take_node(nodes, &track.root):
            return False
        track.levels = 1
    cdef uint32_t level, shift = DIGIT_BITS * (track.levels - 1)
    cdef uint32_t* entry
    if (<uint32_t>(track.next - (track.oldest >> shift << shift)) >> shift == NODE_ENTRIES
            and not _add_level(nodes, track)):
        return False
    track.leaf, level = track.root, track.levels - 1
    while level:
        entry = _entry(nodes, track.leaf, track.next, level)
        if _starts_entry(track.next, level) and not _take_node(nodes, entry):
            return False
        track.leaf = entry[0]
        level -= 1
    return True


cdef inline bint push_row(Slots* nodes, Track* track, uint32_t position) noexcept nogil:
    """False if there is no node to spare, which cannot be once room has been made."""
    if (track.levels <= 1 or _starts_entry(track.next, 1)) and not _open_leaf(nodes, track):
        return False
    _entry(nodes, track.leaf, track.next, 0)[0] = position
    track.next += 1
    return True


cdef inline void pop_row(Slots* nodes, Track* track) noexcept nogil:
    """Drop the oldest row, and free the nodes that it was the last of."""
    track.oldest += 1
    if not _starts_entry(track.oldest, 1):
        return
    cdef uint32_t node = track.root, level = track.levels - 1
    while level:
        node = _entry(nodes, node, track.oldest - 1, level)[0]
        if _starts_entry(track.oldest, level):
            release_slot(nodes, node)
        level -= 1


cdef inline uint64_t most_nodes(uint64_t rows, uint64_t tracks) noexcept nogil:
    """That so many rows take, however they lie on so many tracks."""
    return rows // (NODE_ENTRIES - 1) + (tracks + 1) * NODES_A_TRACK
