"""Places a ring's parts in one region. A directory stores this layout, so it is a file format."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT32_MAX, int64_t, uint32_t

from .column cimport Column
from .packed cimport Packed, chunks_for
from .region cimport Region, commit
from .ring cimport MAX_FIELDS, Header, Ring, Row, Span
from .room cimport commit_slots
from .slots cimport Compress, Decompress, FreeList, Slots
from .tree cimport lay_out_tree

cnp.import_array()

cdef enum:  # the region's sections; each array of slots then has two, its links and its contents
    HEADER, LANES, ROWS, TREE, FIRST_POOL

# Smaller frames would gain nothing, and LZ4 takes no larger ones.
PACKED_SIZES = range(256, 0x7E000000)


cdef void _lay_out_record(Ring* ring, tuple columns, bint masked):
    cdef size_t index, unit, end = sizeof(Row) + 2 * sizeof(uint32_t) * ring.key_count
    cdef Column column
    if masked:
        ring.mask_offset = end
        end += sizeof(float)
    for index, column in enumerate(columns):
        unit = min(column.store.itemsize, 4)
        ring.columns[index] = Span((end + unit - 1) // unit * unit, column.size)
        end = ring.columns[index].offset + column.size
    ring.stride = (end + 3) // 4 * 4


cdef int _size_slots(Ring* ring, Slots* slots, Column key, size_t eager, codec) except -1:
    # Every row a chain of its own, and the first state of the row that evicts one.
    reserved = max((2 * <size_t>ring.capacity + 1) * key.format.depth, eager)
    if reserved > INT32_MAX:
        raise ValueError(f"{key.name} could need {reserved:,} frames at this capacity, "
                         f"and the limit is {INT32_MAX:,}")
    slots.slot_bytes = slots.frame_bytes = key.format.size
    slots.depth, slots.eager, slots.reserved = key.format.depth, eager, reserved
    if codec is None or key.frame_bytes not in PACKED_SIZES:
        return 0
    slots.compress, slots.decompress = <Compress><size_t>codec[0], <Decompress><size_t>codec[1]
    slots.scratch = <char*>PyMem_Malloc(2 * slots.frame_bytes)
    slots.codec_state = PyMem_Malloc(codec[2])
    if slots.scratch == NULL or slots.codec_state == NULL:
        raise MemoryError()
    slots.slot_bytes, slots.chunks = sizeof(Packed), ring.keys + ring.pool_count
    ring.pool_count += 1
    slots.chunks.slot_bytes = max(64, 1 << (key.frame_bytes // 64).bit_length())
    reserved *= <object>chunks_for(slots, slots.frame_bytes)
    slots.chunks.reserved, slots.chunks.capped = min(reserved, INT32_MAX), reserved > INT32_MAX
    return 0


cdef list _section_sizes(const Ring* ring):
    cdef Ring probe = ring[0]
    sizes = [
        sizeof(Header) + ring.pool_count * sizeof(FreeList),
        ring.lane_count * sizeof(int64_t),
        <object>ring.capacity * ring.stride,
        lay_out_tree(&probe.tree, NULL, ring.capacity) if ring.tree.height else 0,
    ]
    for pool in range(ring.pool_count):
        reserved = <object>ring.keys[pool].reserved
        sizes += [reserved * sizeof(uint32_t), reserved * ring.keys[pool].slot_bytes]
    return sizes


cdef Region lay_out(Ring* ring, tuple keys, tuple columns, bint prioritized, size_t eager,
                    bint masked, codec, file):
    """Fill in a zeroed ring that has its capacity and lanes. Nothing is committed."""
    cdef int index
    if max(len(keys), len(columns)) > MAX_FIELDS:
        raise ValueError(f"a buffer can have {MAX_FIELDS} observation fields at most, "
                         "and as many others")
    ring.keys = <Slots*>PyMem_Calloc(2 * len(keys), sizeof(Slots))
    ring.columns = <Span*>PyMem_Calloc(len(columns), sizeof(Span))
    if ring.keys == NULL or ring.columns == NULL:
        raise MemoryError()
    ring.key_count = ring.pool_count = len(keys)
    ring.column_count, ring.tree.height = len(columns), prioritized
    _lay_out_record(ring, columns, masked)
    for index in range(ring.key_count):
        _size_slots(ring, ring.keys + index, keys[index], eager, codec)

    cdef Region region = Region(_section_sizes(ring), file)
    ring.backing = &region.backing
    ring.header = <Header*>region.section(HEADER)
    ring.lanes = <int64_t*>region.section(LANES)
    ring.rows = region.section(ROWS)
    if prioritized:
        lay_out_tree(&ring.tree, <double*>region.section(TREE), ring.capacity)
    for index in range(ring.pool_count):
        ring.keys[index].free = <FreeList*>(ring.header + 1) + index
        ring.keys[index].links = <uint32_t*>region.section(FIRST_POOL + 2 * index)
        ring.keys[index].contents = region.section(FIRST_POOL + 2 * index + 1)
    return region


cdef int commit_rows(Ring* ring, Region region) except -1:
    """Commit all that has a fixed size, and the slots in use. `make_room` does the rest."""
    cdef Slots* slots
    cdef int index
    for index, size in enumerate(_section_sizes(ring)[:FIRST_POOL]):
        if not commit(ring.backing, region.section(index), 0, size):
            raise region.shortage(f"the buffer needs {size:,} bytes for its rows")
    for index in range(ring.pool_count):
        slots = ring.keys + index
        if slots.free.high_water > slots.reserved:
            raise ValueError("it claims more frames than it has room for")
        slots.free.committed = 0
        if not commit_slots(ring.backing, slots, max(slots.free.high_water, slots.eager)):
            raise region.shortage("there is no room for the buffer's states")
    return 0


cdef void free_layout(Ring* ring) noexcept:
    for key in range(ring.key_count):
        PyMem_Free(ring.keys[key].scratch)
        PyMem_Free(ring.keys[key].codec_state)
    PyMem_Free(ring.keys)
    PyMem_Free(ring.columns)
