"""Moves compressed frames between an engine and a checkpoint. Writes must be paused."""

cimport numpy as cnp
from libc.stdint cimport uint32_t

from .arrays cimport data
from .engine cimport Engine
from .packed cimport chunks_for, join_chunks, packed_at, store_packed, unpack_frame
from .room cimport commit_slots
from .slots cimport Slots

import numpy as np

cnp.import_array()


cdef Slots* _slots(Engine engine, size_t key, cnp.ndarray listed) except NULL:
    if not engine.packed[key] or (listed >= engine.ring.keys[key].free.high_water).any():
        raise IndexError("these are not compressed frames")
    return engine.ring.keys + key


def packed_sizes(Engine engine not None, size_t key, listed):
    cdef cnp.ndarray index = np.array(listed, np.uint32), sizes = np.empty(len(index), np.uint32)
    cdef const Slots* slots = _slots(engine, key, index)
    cdef Py_ssize_t n
    for n in range(len(index)):
        (<uint32_t*>data(sizes))[n] = packed_at(slots, (<uint32_t*>data(index))[n]).size
    return sizes


def read_packed(Engine engine not None, size_t key, listed):
    """The frames' stored bytes, end to end."""
    cdef cnp.ndarray index = np.array(listed, np.uint32)
    cdef const Slots* slots = _slots(engine, key, index)
    total = packed_sizes(engine, key, index).sum(dtype=np.int64)
    cdef cnp.ndarray joined = np.empty(total, np.uint8)
    cdef char* out = data(joined)
    cdef Py_ssize_t n
    for n in range(len(index)):
        packed = packed_at(slots, (<uint32_t*>data(index))[n])[0]
        join_chunks(slots, packed, out)
        out += packed.size
    return joined


def write_packed(Engine engine not None, size_t key, uint32_t first_slot, sizes, joined):
    """Fill consecutive slots of a fresh engine, and check that each frame decompresses."""
    cdef cnp.ndarray lengths = np.array(sizes, np.uint32)
    cdef cnp.ndarray values = np.ascontiguousarray(joined, np.uint8)
    cdef Slots* slots = _slots(engine, key, first_slot + np.arange(len(lengths)))
    if not (0 < lengths.min() <= lengths.max() <= slots.frame_bytes
            and lengths.sum(dtype=np.int64) == len(values)):
        raise ValueError("a compressed frame has an impossible size")
    most = slots.chunks.free.high_water + chunks_for(slots, len(values)) + len(lengths)
    if not commit_slots(engine.ring.backing, slots.chunks, min(most, slots.chunks.reserved)) or (
            slots.chunks.capped and most > slots.chunks.reserved):
        raise engine.region.shortage("there is no room for the buffer's states")
    cdef const char* source = data(values)
    cdef uint32_t n, size
    for n in range(len(lengths)):
        size = (<uint32_t*>data(lengths))[n]
        store_packed(slots, first_slot + n, source, size)
        source += size
        if not unpack_frame(slots, first_slot + n, slots.scratch,
                            slots.scratch + slots.frame_bytes):
            raise ValueError("a frame does not decompress")
