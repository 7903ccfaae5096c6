# NumPy views of a ring's memory, by position or by slot. They take no lock.

cimport numpy as cnp
from libc.stdint cimport uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport LINK_SHIFT, TERMINATED, TRUNCATED, Row, states_of
from ..store.slots cimport Slots
from ..store.tree cimport has_leaves
from ..values.columns cimport Column

import numpy as np

ROW_TERMINATED, ROW_TRUNCATED, ROW_LINK_SHIFT = TERMINATED, TRUNCATED, LINK_SHIFT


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
    """The oldest live id, the next id, and the count of `rewrite_log`. Writes must be paused."""
    return engine.ring.header.tail, engine.ring.header.head, engine.ring.header.rewrites


def rewrite_log(Engine engine not None):
    """A circle of the positions whose columns were overwritten last."""
    return engine.region.view(<char*>engine.ring.rewrite_log, (engine.ring.rewrite_log_size,),
                              sizeof(uint32_t), np.dtype(np.uint32), False)
