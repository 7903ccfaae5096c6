"""NumPy views of an engine's storage, by ring position or by slot. They take no lock."""

cimport numpy as cnp
from libc.stdint cimport uint32_t

from .column cimport Column
from .engine cimport Engine
from .ring cimport LINK_SHIFT, TERMINATED, TRUNCATED, Row, states_of
from .slots cimport Slots

import numpy as np

cnp.import_array()

ROW_TERMINATED, ROW_TRUNCATED, ROW_LINK_SHIFT = TERMINATED, TRUNCATED, LINK_SHIFT


cdef _of_rows(Engine engine, const void* first, tuple shape, dtype, bint writable=True):
    return engine.region.view(<char*>first, (engine.ring.capacity, *shape), engine.ring.stride,
                              np.dtype(dtype), writable)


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
    if not engine.ring.tree.height:
        raise ValueError("this engine has no priorities")
    return engine.region.view(<char*>engine.ring.tree.levels[0], (engine.ring.capacity,),
                              sizeof(double), np.dtype(np.float64), True)


def column(Engine engine not None, size_t index):
    cdef Column column = engine.columns[index]
    return _of_rows(engine, engine.ring.rows + engine.ring.columns[index].offset, column.shape,
                    column.store)


def state_slots(Engine engine not None, size_t key, bint writable=False):
    """The slots of each row's state and next state, as two columns."""
    return _of_rows(engine, states_of(<Row*>engine.ring.rows, key), (2,), np.int32, writable)


def frames(Engine engine not None, size_t key, tuple frame_shape not None):
    """A key's slot array, as far as it has been used or is sure to be."""
    cdef Column column = engine.keys[key]
    cdef Slots* slots = engine.ring.keys + key
    if slots.chunks != NULL:
        raise ValueError("compressed frames have no view")
    shape = (max(slots.free.high_water, slots.eager), *frame_shape)
    return engine.region.view(slots.contents, shape, slots.frame_bytes, column.store, True)


def freed_slots(Engine engine not None, size_t key):
    """A key's high-water mark, and a copy of its free list. Writes must be paused."""
    cdef Slots* slots = engine.ring.keys + key
    cdef cnp.ndarray freed = np.empty(slots.free.count, np.uint32)
    cdef uint32_t* out = <uint32_t*>cnp.PyArray_DATA(freed)
    cdef uint32_t index, slot = slots.free.first
    for index in range(slots.free.count):
        out[index] = slot
        slot = slots.links[slot]
    return slots.free.high_water, freed
