"""Adds episodes to a `ReplayMemory`, and reads its batches."""

cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError, PyDict_SetItem
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t

from ..read.choose.by_position cimport ByPosition, by_position
from ..read.choose.global_stream cimport draw_global
from ..read.gather cimport Gather
from ..read.plans cimport read_batch
from ..store.append cimport append_episode, chain_states
from ..store.engine cimport Engine
from ..store.journal cimport hindrance
from ..store.prefetch cimport prefetch_span
from ..store.ring cimport (
    NO_MEMORY,
    REFUSED,
    NewSteps,
    Ring,
    Row,
    head_position,
    mask_of,
    position_of,
    row_at,
    rows_between,
    states_of,
)
from ..store.room cimport commit_slots, make_room_for_run
from ..store.slots cimport slot_at
from ..values.columns cimport DETACH_BYTES, FRESH, MAX_VALUE_AXES, Column, Schema, read_shape
from ..values.shapes cimport MAX_AXES, Shape, data, is_plain, set_length
from .staging cimport stage_episode

import numpy as np
from numpy.random import get_bit_generator

from ..._util.coerce import to_indexes, to_shape
from ...batches import Batch
from ..store.layout import Layout

cnp.import_array()

cdef int MAX_BATCH_AXES = MAX_AXES - MAX_VALUE_AXES
cdef Column REWARD = Column("reward", (1,), np.float32)
cdef Column POSITION = Column("position", (), np.int64)
cdef object new_tuple = tuple.__new__

cdef struct Selection:
    Py_ssize_t count
    ByPosition chosen
    uint32_t* positions
    uint32_t* states
    uint32_t* next_states
    float* rewards
    float* masks


cdef inline void _write_masks(Ring* ring, uint32_t count) noexcept nogil:
    """Of the newest rows, which are one episode's. Users may then overwrite them."""
    cdef uint32_t age, position = head_position(ring)
    for age in range(count):
        position = (position if position else ring.capacity) - 1
        mask_of(ring, row_at(ring, position))[0] = age != 0


cdef int64_t _add(Ring* ring, void* steps) noexcept nogil:
    cdef int64_t wait = hindrance(ring, (<NewSteps*>steps).count)
    if wait:
        return wait
    chain_states(ring, <NewSteps*>steps)
    if not make_room_for_run(ring, <NewSteps*>steps, 1, NULL):
        return NO_MEMORY
    cdef int64_t evicted_ends = append_episode(ring, 1, <NewSteps*>steps, NULL)
    _write_masks(ring, min((<NewSteps*>steps).count, <Py_ssize_t>ring.capacity))
    return evicted_ends


cdef int64_t _resolve(Ring* ring, void* request) noexcept nogil:
    cdef Selection selection = (<Selection*>request)[0]
    cdef ByPosition* chosen = &(<Selection*>request).chosen
    if chosen.selector.choose(&chosen.selector, ring, selection.positions, NULL, selection.count):
        return REFUSED
    cdef Py_ssize_t index
    cdef uint32_t tail = position_of(ring, ring.header.tail), oldest = ring.capacity
    cdef size_t warmed = min(ring.frames.frame_bytes, <size_t>128)
    cdef const Row* row
    for index in range(selection.count):
        row = row_at(ring, selection.positions[index])
        selection.states[index] = states_of(row, 0)[0]
        selection.next_states[index] = states_of(row, 0)[1]
        prefetch_span(slot_at(ring.frames, selection.states[index]), warmed)
        prefetch_span(slot_at(ring.frames, selection.next_states[index]), warmed)
        selection.rewards[index] = row.reward
        selection.masks[index] = mask_of(ring, row)[0]
        oldest = min(oldest, rows_between(ring, tail, selection.positions[index]))
    return ring.header.tail + oldest


cdef int _check_axes(int ndim) except -1:
    if ndim > MAX_BATCH_AXES:
        raise ValueError(f"a batch can have {MAX_BATCH_AXES} axes at most, got {ndim}")
    return 0


cdef int _read_size(Shape* shape, object size) except -1:
    if size is None:
        shape.ndim = 0
    elif type(size) is int and 0 <= size <= 0x7fffffff:
        set_length(shape, size)
    else:
        read_shape(shape, to_shape("the batch size", size))
    return _check_axes(shape.ndim)


cdef inline int _count(stats, str key, Py_ssize_t amount) except -1:
    cdef PyObject* counted = PyDict_GetItemWithError(stats, key)
    return PyDict_SetItem(stats, key, amount if counted == NULL else <object>counted + amount)


cdef Engine allocate(capacity, tuple state_shape, action_dim, dtype, eager, seed):
    obs = Schema("obs", Column("state", state_shape, dtype))
    action = Schema("action", Column("action", (action_dim,), np.float32))
    layout = Layout(capacity, obs, action, Schema("extras", {}), masked=True, eager=eager)
    cdef Engine engine = Engine(layout, seed)
    cdef Ring* ring = &engine.ring
    # What sets its ring apart from a buffer's: writable masks, and the old order of slots.
    ring.mask_offset, ring.header.has_cuts, ring.frames.eager = layout.mask_offset, True, eager
    if not commit_slots(ring, ring.frames, eager):
        raise engine.region.shortage("there is no room for the buffer's states")
    return engine


cdef int add_episode(Engine engine, stats, initial_state, sequence) except -1:
    cdef cnp.ndarray states, actions, rewards
    states, actions, rewards = stage_episode(
        <Column>engine.obs_columns[0], <Column>engine.row_columns[0], REWARD, initial_state,
        sequence)
    cdef NewSteps steps
    steps.count, steps.priorities = cnp.PyArray_DIM(rewards, 0), NULL
    steps.states[0], steps.columns[0] = data(states), data(actions)
    steps.rewards = <const float*>data(rewards)
    cdef int64_t evicted_ends = engine.write(
        _add, &steps, steps.count * engine.step_bytes >= DETACH_BYTES)
    _count(stats, ">add_episode", 1)
    _count(stats, ">add", steps.count)
    if evicted_ends:
        _count(stats, "cache_evicted_s2", evicted_ends)
    return 0


cdef Py_ssize_t size(Engine engine) noexcept:
    # Nothing but an add evicts, so `head` alone gives this, and no lock is needed.
    return min(engine.ring.header.head, engine.ring.capacity)


cdef object random_indexes(Engine engine, n):
    cdef Shape shape
    _read_size(&shape, n)
    cdef int64_t held = size(engine)
    if held == 0:
        return []
    cdef cnp.ndarray positions = POSITION.output(&shape, FRESH)
    draw_global(get_bit_generator(), <int64_t*>data(positions), cnp.PyArray_SIZE(positions), held)
    if n is None:
        return positions.item()
    return positions if sizeof(long) == 8 else positions.astype("l")  # as randint on Windows


cdef object batch(Engine engine, stats, idxs):
    if not (is_plain(idxs) and cnp.PyArray_TYPE(<cnp.ndarray>idxs) == cnp.NPY_INT64):
        idxs = to_indexes("idxs", idxs)
    cdef cnp.ndarray wanted = <cnp.ndarray>idxs
    cdef Column state = <Column>engine.obs_columns[0], action = <Column>engine.row_columns[0]
    cdef Ring* ring = &engine.ring
    cdef Shape shape
    shape.ndim = cnp.PyArray_NDIM(wanted)
    _check_axes(shape.ndim)
    for axis in range(shape.ndim):
        shape.dims[axis] = cnp.PyArray_DIM(wanted, axis)
    states, next_states = state.output(&shape, FRESH), state.output(&shape, FRESH)
    rewards, masks = REWARD.output(&shape, FRESH), REWARD.output(&shape, FRESH)
    actions = action.output(&shape, FRESH)

    cdef Selection selection
    selection.count = cnp.PyArray_SIZE(wanted)
    cdef Gather gather = Gather.create(selection.count, 3)
    selection.chosen = by_position(<const int64_t*>data(wanted))
    selection.positions = <uint32_t*>gather.scratch(3 * sizeof(uint32_t))
    selection.states = selection.positions + selection.count
    selection.next_states = selection.states + selection.count
    selection.rewards, selection.masks = <float*>data(rewards), <float*>data(masks)
    gather.add(&action.format, ring.rows + ring.columns.offset, ring.stride, selection.positions,
               1, data(actions))
    gather.add(&state.format, ring.frames.contents, state.size, selection.states, 1, data(states))
    gather.add(&state.format, ring.frames.contents, state.size, selection.next_states, 1,
               data(next_states))
    if read_batch(engine, _resolve, &selection, gather, 0) == REFUSED:
        raise IndexError(f"position {selection.chosen.refused} holds no transition: "
                         f"the memory holds {size(engine)} of {ring.capacity}")
    _count(stats, ">batch", 1)
    return new_tuple(Batch, (states, actions, rewards, masks, next_states))
