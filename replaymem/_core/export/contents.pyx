"""NumPy views of a ring's memory, by position or by slot, which take no lock.

It also gives the ring's masses and texts.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t

from ..read.choose.stretch cimport Stretch, cover_newest
from ..read.gather cimport Gather
from ..read.plans cimport plan_columns, read_batch
from ..store.engine cimport Engine
from ..store.episodes cimport step_of
from ..store.ring cimport (
    LINK_SHIFT,
    NO_MEMORY,
    REFUSED,
    Ring,
    Row,
    position_of,
    row_count,
    states_of,
)
from ..store.slots cimport Slots
from ..store.starts cimport Starts, find_starts
from ..store.tree cimport has_leaves, total_mass
from ..values.columns cimport Column
from ..values.shapes cimport data

import numpy as np

cnp.import_array()

ROW_LINK_SHIFT = LINK_SHIFT


cdef _of_rows(Engine engine, const void* first, tuple shape, dtype, bint writable=True):
    return engine.region.view(<char*>first, (engine.ring.capacity, *shape), engine.ring.stride,
                              np.dtype(dtype), writable)


cdef Slots* _pool(Engine engine, str name) except NULL:
    return engine.ring.pools + <size_t>[pool.name for pool in engine.layout.pools].index(name)


cdef Slots* _frames(Engine engine, size_t field) except NULL:
    if field >= <size_t>engine.ring.obs_count:
        raise IndexError(field)
    return engine.ring.frames + field


def records(Engine engine not None):
    """Each row's bytes."""
    return _of_rows(engine, engine.ring.rows, (engine.ring.stride,), np.uint8)


def pool_bytes(Engine engine not None, str name not None):
    """The links and the contents of the slots that a pool has used."""
    cdef const Slots* slots = _pool(engine, name)
    used, byte = slots.free.high_water, np.dtype(np.uint8)
    return (engine.region.view(<char*>slots.links, (used * sizeof(uint32_t),), 1, byte, True),
            engine.region.view(slots.contents, (used * slots.slot_bytes,), 1, byte, True))


def bits(Engine engine not None):
    """Each row's flags and link."""
    return _of_rows(engine, &(<Row*>engine.ring.rows).bits, (), np.uint32)


def rewards(Engine engine not None):
    return _of_rows(engine, &(<Row*>engine.ring.rows).reward, (), np.float32)


def masks(Engine engine not None):
    if not engine.ring.mask_offset:
        raise ValueError("this engine keeps no terminal mask")
    return _of_rows(engine, engine.ring.rows + engine.ring.mask_offset, (), np.float32)


def masses(Engine engine not None):
    """The leaves of the sum tree."""
    if not has_leaves(&engine.ring.tree):
        raise ValueError("this engine has no priorities")
    return engine.region.view(<char*>engine.ring.tree.levels[0], (engine.ring.capacity,),
                              sizeof(double), np.dtype(np.float64), True)


def kept_priorities(Engine engine not None):
    """What `priority_of` takes for each row."""
    if not engine.ring.priority_offset:
        return np.full(engine.ring.capacity, np.nan)
    return _of_rows(engine, engine.ring.rows + engine.ring.priority_offset, (), np.float64)


def column(Engine engine not None, size_t index):
    cdef Column column = engine.row_columns[index]
    return _of_rows(engine, engine.ring.rows + engine.ring.columns[index].offset, column.shape,
                    column.store)


def state_slots(Engine engine not None, size_t field, bint writable=False):
    """The slots of each row's state and next state, as two columns."""
    return _of_rows(engine, states_of(<Row*>engine.ring.rows, field), (2,), np.int32, writable)


def frames(Engine engine not None, size_t field, tuple frame_shape not None):
    """A field's slot array, as far as it has been used or is sure to be."""
    cdef Column column = engine.obs_columns[field]
    cdef Slots* slots = _frames(engine, field)
    if slots.chunks != NULL:
        raise ValueError("compressed frames have no view")
    shape = (max(slots.free.high_water, slots.eager), *frame_shape)
    return engine.region.view(slots.contents, shape, slots.frame_bytes, column.store, True)


def freed_slots(Engine engine not None, size_t field):
    """A field's high-water mark, and a copy of its free list. Writes must be paused."""
    cdef Slots* slots = _frames(engine, field)
    cdef cnp.ndarray freed = np.empty(slots.free.count, np.uint32)
    cdef uint32_t* out = <uint32_t*>cnp.PyArray_DATA(freed)
    cdef uint32_t index, slot = slots.free.first
    for index in range(slots.free.count):
        out[index] = slot
        slot = slots.links[slot]
    return slots.free.high_water, freed


def progress(Engine engine not None):
    """The oldest live id, the next id, and the two logs' counts. Writes must be paused."""
    header = engine.ring.header
    return header.tail, header.head, header.rewrites, header.mass_changes


def logs(Engine engine not None):
    """Two circles: the positions whose columns were overwritten last, and those whose masses."""
    cdef const Ring* ring = &engine.ring
    return [engine.region.view(<char*>(ring.mass_log if of_masses else ring.rewrite_log),
                               (ring.mass_log_size if of_masses else ring.rewrite_log_size,),
                               sizeof(uint32_t), np.dtype(np.uint32), False)
            for of_masses in (False, True)]


def oldest_step(Engine engine not None):
    """That of the oldest row, or 0. Writes must be paused."""
    cdef const Ring* ring = &engine.ring
    return step_of(&ring.index, position_of(ring, ring.header.tail)) if row_count(ring) else 0


cdef struct Weighing:
    Starts* kept
    uint32_t after, newest
    bint across
    double mass


cdef int64_t _weigh(Ring* ring, void* request) noexcept nogil:
    cdef Weighing* weighing = <Weighing*>request
    cdef uint32_t rows = min(weighing.newest, row_count(ring))
    cdef Starts* starts = NULL
    cdef Stretch stretch
    if weighing.after:
        starts = find_starts(ring, weighing.kept, weighing.after, weighing.across)
        if starts == NULL:
            return NO_MEMORY
    if starts == NULL and not has_leaves(&ring.tree):
        weighing.mass = rows
    elif starts == NULL and rows == row_count(ring):
        weighing.mass = total_mass(&ring.tree)
    else:
        weighing.mass = cover_newest(&stretch, ring, starts, rows)
    return 0


def drawable_mass(Engine engine not None, uint32_t after, bint across, uint32_t newest):
    """The mass of the rows that `sample_ids` would draw among, or else their number."""
    cdef Weighing weighing = Weighing(&engine.starts[0], after, newest, across, 0)
    if engine.inspect(_weigh, &weighing, False) == NO_MEMORY:
        raise MemoryError("not enough memory to list the windows")
    return weighing.mass


cdef int64_t _if_live(Ring* ring, void* oldest) noexcept nogil:
    return (<int64_t*>oldest)[0] if (<int64_t*>oldest)[0] >= ring.header.tail else REFUSED


def texts(Engine engine not None, ids):
    """A block's members that are text, for some ids that have been issued."""
    cdef cnp.ndarray positions = (ids % engine.ring.capacity).astype(np.uint32)
    cdef int64_t oldest = ids.min()
    cdef list arrays = [np.empty(len(ids), object) if column.is_text else None
                        for column in engine.row_columns]
    cdef Gather gather = Gather.create(len(ids), 0)
    plan_columns(engine, gather, arrays, <uint32_t*>data(positions), 1)
    if read_batch(engine, _if_live, &oldest, gather, len(ids)) == REFUSED:
        raise RuntimeError("rows were lost while they were being saved")
    return {f"column_{number}": arrays[number] for number in engine.layout.text_columns}
