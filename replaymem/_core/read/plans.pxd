# Tells a Gather where a ring's fields lie, and has the engine run it.

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport PAUSED, Operation
from ..store.slots cimport Slots
from ..values.columns cimport DETACH_BYTES, Column
from ..values.shapes cimport data
from .fetch_texts cimport read_with_texts
from .frames cimport Indexes
from .gather cimport Gather, run_gather

cdef enum:
    DETACH_STEPS = 1 << 14  # following this many links is worth releasing the GIL for


cdef inline int plan_states(Engine engine, Gather gather, list arrays, Indexes* frames,
                            size_t states) except -1:
    """`states` for each sample, whose frames will be listed in `frames`. None is skipped."""
    cdef Column column
    cdef const Slots* slots
    cdef int field
    for field in range(engine.ring.obs_count):
        if arrays[field] is None:
            frames[field] = NULL
            continue
        column, slots = <Column>engine.obs_columns[field], engine.ring.frames + field
        frames[field] = <uint32_t*>gather.scratch(states * slots.depth * sizeof(uint32_t))
        if slots.is_jpeg:
            gather.add_jpegs(slots, frames[field], states, column.codec, arrays[field])
            continue
        gather.add(&column.format, slots.contents, column.format.size, frames[field], states,
                   data(<cnp.ndarray>arrays[field]))
        if slots.chunks != NULL:
            gather.unpack_last(slots)
    return 0


cdef inline int plan_columns(Engine engine, Gather gather, list arrays, const uint32_t* positions,
                             size_t steps) except -1:
    """`steps` for each sample, whose rows will be listed in `positions`. None is skipped."""
    cdef int index
    for index in range(engine.ring.column_count):
        if arrays[index] is None:
            continue
        if (<Column>engine.row_columns[index]).is_text:
            gather.text_arrays, gather.positions = arrays, positions
            continue
        gather.add(&(<Column>engine.row_columns[index]).format,
                   engine.ring.rows + engine.ring.columns[index].offset, engine.ring.stride,
                   positions, steps, data(<cnp.ndarray>arrays[index]))
    return 0


cdef inline int64_t _read(Engine engine, Operation resolve, void* request, Gather gather,
                          bint slow) except? PAUSED:
    if gather.text_arrays is not None:
        return read_with_texts(engine, resolve, request, gather, slow)
    return engine.read(resolve, request, run_gather, <void*>gather, slow)


cdef inline int64_t read_batch(Engine engine, Operation resolve, void* request, Gather gather,
                               size_t steps) except? PAUSED:
    """`resolve` chooses, expands to at most `steps` steps in all, and lists the frames."""
    cdef bint slow = steps >= DETACH_STEPS or gather.nbytes >= DETACH_BYTES
    if gather.jpeg_arrays is None:
        return _read(engine, resolve, request, gather, slow)
    cdef int64_t oldest = _read(engine, resolve, request, gather, True)
    if oldest >= 0:
        gather.decode_jpegs()
    return oldest
