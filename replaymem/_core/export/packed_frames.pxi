# Moves compressed frames between a ring and a checkpoint. Writes must be paused.

cimport numpy as cnp
from libc.stdint cimport uint32_t

from ..store.engine cimport Engine
from ..store.packed cimport chunks_for, join_chunks, packed_at, store_packed, unpack_frame
from ..store.room cimport commit_slots
from ..store.slots cimport Slots
from ..values.shapes cimport data

import numpy as np


cdef Slots* _packed_frames(Engine engine, size_t field, cnp.ndarray listed) except NULL:
    cdef Slots* slots = _frames(engine, field)
    if slots.chunks == NULL or (listed >= slots.free.high_water).any():
        raise IndexError("these are not compressed frames")
    return slots


def packed_sizes(Engine engine not None, size_t field, listed):
    cdef cnp.ndarray index = np.array(listed, np.uint32), sizes = np.empty(len(index), np.uint32)
    cdef const Slots* slots = _packed_frames(engine, field, index)
    cdef Py_ssize_t n
    for n in range(len(index)):
        (<uint32_t*>data(sizes))[n] = packed_at(slots, (<uint32_t*>data(index))[n]).size
    return sizes


def read_packed(Engine engine not None, size_t field, listed):
    """The frames' stored bytes, end to end."""
    cdef cnp.ndarray index = np.array(listed, np.uint32)
    cdef const Slots* slots = _packed_frames(engine, field, index)
    total = packed_sizes(engine, field, index).sum(dtype=np.int64)
    cdef cnp.ndarray joined = np.empty(total, np.uint8)
    cdef char* out = data(joined)
    cdef Py_ssize_t n
    for n in range(len(index)):
        packed = packed_at(slots, (<uint32_t*>data(index))[n])[0]
        join_chunks(slots, packed, out)
        out += packed.size
    return joined


def write_packed(Engine engine not None, size_t field, uint32_t first_slot, sizes, joined):
    """Fill consecutive slots of a fresh engine, and check that each frame decompresses."""
    cdef cnp.ndarray lengths = np.array(sizes, np.uint32)
    cdef cnp.ndarray values = np.ascontiguousarray(joined, np.uint8)
    cdef Slots* slots = _packed_frames(engine, field, first_slot + np.arange(len(lengths)))
    if not (0 < lengths.min() <= lengths.max() <= slots.frame_bytes
            and lengths.sum(dtype=np.int64) == len(values)):
        raise ValueError("a compressed frame has an impossible size")
    most = slots.chunks.free.high_water + chunks_for(slots, len(values)) + len(lengths)
    if not commit_slots(&engine.ring, slots.chunks, min(most, slots.chunks.reserved)) or (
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
