# Puts compressed frames into a fresh engine, and checks that each can be read.

cimport numpy as cnp
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy

from ..store.codec cimport DELTA_SIZE_BITS, OLDEST_AGE, Coded, decode, decoding_bytes, padded
from ..store.engine cimport Engine
from ..store.packed cimport chunks_for, codec_scratch, pack_frame, store_packed, unpack_frame
from ..store.repair cimport bases_fit, rebuild_frames
from ..store.room cimport commit_slots
from ..store.slots cimport NO_SLOT, Slots, link_at
from ..values.shapes cimport data

import numpy as np


cdef Slots* _room_for_packed(Engine engine, size_t field, size_t first_slot, size_t count,
                             size_t size) except NULL:
    """For so many frames of `size` bytes in all."""
    cdef Slots* slots = _frames(engine, field)
    if slots.chunks == NULL or first_slot + count > slots.free.high_water:
        raise IndexError("these are not compressed frames")
    most = slots.chunks.free.high_water + chunks_for(slots, size) + count
    if not commit_slots(&engine.ring, slots.chunks, min(most, slots.chunks.reserved)) or (
            slots.chunks.capped and most > slots.chunks.reserved):
        raise engine.region.shortage("there is no room for the buffer's states")
    return slots


def write_packed(Engine engine not None, size_t field, uint32_t first_slot, sizes, ages, joined):
    """Fill consecutive slots with frames as they were stored. `check_chains` must follow."""
    cdef cnp.ndarray lengths = np.array(sizes, np.uint32)
    cdef cnp.ndarray depths = np.array(np.broadcast_to(ages, len(lengths)), np.uint8)
    cdef cnp.ndarray values = np.ascontiguousarray(joined, np.uint8)
    cdef Slots* slots = _room_for_packed(engine, field, first_slot, len(lengths), len(values))
    if not (0 < lengths.min() <= lengths.max() <= slots.frame_bytes and depths.max() <= OLDEST_AGE
            and lengths.max(initial=0, where=depths > 0) < 1 << DELTA_SIZE_BITS
            and lengths.sum(dtype=np.int64) == len(values)):
        raise ValueError("a compressed frame has an impossible size or age")
    cdef Coded coded = Coded(data(values), 0, 0)
    cdef uint32_t n
    for n in range(len(lengths)):
        coded.size, coded.age = (<uint32_t*>data(lengths))[n], (<uint8_t*>data(depths))[n]
        store_packed(slots, first_slot + n, coded)
        memcpy(codec_scratch(slots), coded.bytes, coded.size)
        # Whether a delta is sound does not depend on the frame that it is applied to.
        if not decode(slots.scratch, slots.frame_bytes, codec_scratch(slots), coded.size,
                      coded.age):
            raise ValueError("a frame does not decompress")
        coded.bytes += coded.size


def check_chains(Engine engine not None, size_t field):
    _frames(engine, field)
    if not (rebuild_frames(&engine.ring, field) and bases_fit(&engine.ring, field)):
        raise ValueError("its compressed frames do not follow from one another")


def pack_frames(Engine engine not None, size_t field, uint32_t first_slot, frames, follows):
    """Compress frames into consecutive slots. One that `follows` links to an earlier slot."""
    cdef cnp.ndarray whole = np.ascontiguousarray(frames), linked = np.array(follows, bool)
    cdef Slots* slots = _room_for_packed(engine, field, first_slot, len(linked), whole.nbytes)
    if whole.nbytes != len(linked) * slots.frame_bytes:
        raise ValueError("these frames are of another size")
    cdef const char* base
    cdef uint32_t n, before
    for n in range(len(linked)):
        before = link_at(slots, first_slot + n)
        if not (data(linked)[n] and before < first_slot + n):
            base = NULL
        elif before >= first_slot:
            base = data(whole) + (before - first_slot) * slots.frame_bytes
        else:
            unpack_frame(slots, before, slots.scratch, codec_scratch(slots), NO_SLOT, slots.scratch)
            base = slots.scratch
        pack_frame(slots, first_slot + n, data(whole) + n * slots.frame_bytes, base)


def decode_frame(bytes stored not None, size_t size, bytes base=None):
    """A key frame of `size` bytes, or with the frame before it, a delta."""
    if not 0 < <size_t>len(stored) <= size or (base is not None and <size_t>len(base) != size):
        raise ValueError("a compressed frame has an impossible size")
    cdef cnp.ndarray frame = np.empty(padded(size), np.uint8)
    cdef cnp.ndarray scratch = np.empty(decoding_bytes(size), np.uint8)
    memcpy(data(scratch), <const char*>stored, len(stored))
    if base is not None:
        memcpy(data(frame), <const char*>base, size)
    if not decode(data(frame), size, data(scratch), len(stored), base is not None):
        raise ValueError("a frame does not decompress")
    return data(frame)[:size]
