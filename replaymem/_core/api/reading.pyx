"""Reads a `ReplayBuffer`. Each function makes its arrays, and plans how the engine fills them."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memchr, memset

from ..read.choose.by_id cimport ById, by_id
from ..read.choose.newest cimport Newest, newest_of
from ..read.choose.prioritized cimport prioritized
from ..read.choose.selector cimport EMPTY, NO_MASS, NO_WINDOW, Selector
from ..read.choose.uniform cimport uniform
from ..read.choose.whole_windows cimport Need, WholeWindows, whole_windows
from ..read.expand.goals cimport EPISODE, FINAL, FUTURE, Goals
from ..read.expand.n_step cimport NStep, Outcomes
from ..read.expand.offsets cimport Offsets
from ..read.expand.windows cimport Windows
from ..read.gather cimport Gather
from ..read.plans cimport DETACH_STEPS, plan_columns, plan_states, read_batch
from ..read.scalars cimport Scalars
from ..read.sums cimport Sum
from ..store.continuity cimport may_be_broken, percent_broken
from ..store.engine cimport Engine
from ..store.ring cimport NO_MEMORY, REFUSED
from ..store.tree cimport has_leaves
from ..values.columns cimport DETACH_BYTES, FRESH, Column, Schema, read_shape
from ..values.scalars cimport read_number
from ..values.shapes cimport Shape, data, item_count, set_length
from .accepting cimport REWARD, TERMINATED_FLAG, TRUNCATED_FLAG, copied
from .compose cimport (
    AnchorRequest,
    Choice,
    GoalRequest,
    LocateRequest,
    PriorityRequest,
    StepRequest,
    TransitionRequest,
    WalkRequest,
    resolve_anchors,
    resolve_goals,
    resolve_locations,
    resolve_priorities,
    resolve_steps,
    resolve_transitions,
    resolve_walks,
)

from math import prod

import numpy as np

from ..._util.coerce import (
    to_batch_shape,
    to_count,
    to_flag,
    to_id_list,
    to_indexes,
    to_real,
    to_walks,
)
from ..._util.errors import NothingToDrawError
from ..._util.picking import AsStored, pick
from ...batches import Locations, Sequences, Steps, Transitions, WithGoals

cnp.import_array()

cdef Column WEIGHT = Column("weight", (), np.float32), DISCOUNT = Column("discount", (), np.float32)
cdef Column IDS = Column("ids", (), np.int64), MASK = Column("mask", (), bool)
cdef Column STEPS = Column("steps", (), np.int32)
# A float32 whose mark stays on a clip's rewards, so that no study takes them for the truth.
cdef object RELABELLED = np.dtype(np.float32, metadata={"relabelled": True})
cdef dict STRATEGIES = {"future": FUTURE, "final": FINAL, "episode": EPISODE}
cdef dict SEQUENCE_PICKS = {**pick(None, {}), "next_obs": []}

# The selectors of one draw, each of which draws from the one before it.
cdef struct Chain:
    Selector usual
    Newest newest
    WholeWindows whole


cdef inline Py_ssize_t _count(str name, object value, int least) except -1:
    cdef double number
    if type(value) is int and read_number(value, &number) and least <= number <= INT32_MAX:
        return <Py_ssize_t>number
    return to_count(name, value, least, INT32_MAX)


cdef inline Py_ssize_t _read_batch_shape(str name, object value, Shape* rows,
                                         Choice* choice) except -1:
    """Returns how many rows the batches have in all."""
    if type(value) is int:
        choice.batch_size = _count(name, value, 0)
        set_length(rows, choice.batch_size)
        return choice.batch_size
    shape = to_batch_shape(name, value)
    read_shape(rows, shape)
    choice.batch_size = rows.dims[rows.ndim - 1]
    return prod(shape)


cdef inline double _real(str name, object value, double most) except -1:
    cdef double number
    if read_number(value, &number) and 0 <= number <= most and number < INFINITY:
        return number
    return to_real(name, value, most)


cdef inline object _given(object out, str name):
    return FRESH if out is None else getattr(out, name)


cdef inline Selector _usual_selector(Engine engine) noexcept:
    if has_leaves(&engine.ring.tree):
        return prioritized(&engine.ring, &engine.stream)
    return uniform(&engine.stream)


cdef Selector* _chain(Chain* chain, Engine engine, Need need, Gather memory) except NULL:
    """What draws a row that meets the need for each of the samples of `memory`."""
    cdef Selector* last = &chain.usual
    chain.usual = _usual_selector(engine)
    if need.newest < engine.ring.capacity:
        chain.newest = newest_of(last, need.newest)
        last = &chain.newest.selector
    if need.after:
        chain.whole = whole_windows(last, need, engine.starts,
                                    <uint32_t*>memory.scratch(2 * sizeof(uint32_t)), memory.samples)
        last = &chain.whole.selector
    return last


cdef int _check_apart(list arrays) except -1:
    cdef cnp.ndarray one, other
    cdef Py_ssize_t index, earlier
    for index in range(len(arrays)):
        one = <cnp.ndarray>arrays[index]
        for earlier in range(0 if one is None else index):
            other = <cnp.ndarray>arrays[earlier]
            if (other is not None and data(one) < data(other) + cnp.PyArray_NBYTES(other)
                    and data(other) < data(one) + cnp.PyArray_NBYTES(one)):
                raise ValueError("out: two of its arrays share memory")
    return 0


cdef int _raise_refusal(Engine engine, int64_t status, Selector* selector) except -1:
    if status == EMPTY:
        raise NothingToDrawError("cannot sample from an empty buffer")
    if status == NO_MASS:
        raise NothingToDrawError("cannot sample: every row has priority 0, of those to draw among")
    if status == NO_MEMORY:
        raise MemoryError("not enough memory to list the windows")
    if status == NO_WINDOW:
        raise _no_window(engine, (<WholeWindows*>selector).need)
    if status == REFUSED:
        refused, counters = (<ById*>selector).refused, engine.counters()
        fate = "has been evicted" if 0 <= refused < counters["tail"] else "was never issued"
        raise ValueError(f"ids holds {refused}, which {fate}; "
                         f"the live ids are range({counters['tail']}, {counters['head']})")
    return 0


cdef object _no_window(Engine engine, Need need):
    priority = "" if engine.alpha is None else " that start at a priority above 0"
    among = f" among its newest {need.newest:,} rows" if need.newest < engine.ring.capacity else ""
    return NothingToDrawError(
        f"no {'environment' if need.across else 'episode'} in the buffer has "
        f"{need.after + <size_t>1} consecutive steps{priority}{among}; "
        "ask for fewer, or draw windows with pad=True")


cdef inline int _need_episodes(Engine engine) except -1:
    if not may_be_broken(&engine.ring):
        return 0
    cdef int64_t percent = engine.peek(percent_broken, NULL)
    if percent:
        raise ValueError(
            f"this read needs episodes, but {percent}% of the adds were silent_resets: their obs "
            "was not the last next_obs of their env. Add observations before any noise or moving "
            "normalisation, and give each environment its own env=")
    return 0


cdef int _plan_sums(Engine engine, TransitionRequest* request, Gather gather,
                    list columns) except -1:
    """Take the summed columns out of `columns`, so that they are not gathered."""
    cdef Column column
    cdef Py_ssize_t index
    request.sums = <Sum*>gather.allocate(len(engine.summed) * sizeof(Sum))
    for index in engine.summed:
        column = engine.row_columns[index]
        request.sums[request.sum_count] = Sum(
            engine.ring.columns[index].offset, column.items, column.format.wide_size,
            column.to_double, column.from_double, data(<cnp.ndarray>columns[index]),
            <double*>gather.allocate(2 * column.items * sizeof(double)), False)
        request.sum_count += 1
        columns[index] = None
    return 0


cdef inline int _check_sums(Engine engine, const TransitionRequest* request) except -1:
    cdef size_t index
    for index in range(request.sum_count):
        if request.sums[index].overflowed:
            if request.choice.counted:
                engine.uncount(request.windows.count)
            column = engine.row_columns[engine.summed[index]]
            raise ValueError(f"the n-step sum of {column.name} is too large for {column.dtype}; "
                             f"give its Field a wider dtype, with store='{column.store}'")
    return 0


cdef object _plan_transitions(Engine engine, TransitionRequest* request, const Shape* rows,
                              Gather gather, object out):
    """Returns the batch that the request will fill."""
    cdef NStep* windows = &request.windows
    cdef list states = [], next_states = [], columns = []
    obs = engine.obs.output(rows, _given(out, "obs"), states)
    next_obs = engine.obs.output(rows, _given(out, "next_obs"), next_states)
    action = engine.action.output(rows, _given(out, "action"), columns)
    extras = engine.extras.output(rows, _given(out, "extras"), columns)
    reward = REWARD.output(rows, _given(out, "reward"))
    terminated = TERMINATED_FLAG.output(rows, _given(out, "terminated"))
    truncated = TRUNCATED_FLAG.output(rows, _given(out, "truncated"))
    weight, ids = WEIGHT.output(rows, _given(out, "weight")), IDS.output(rows, _given(out, "ids"))
    discount = DISCOUNT.output(rows, _given(out, "discount"))
    steps = _given(out, "steps")  # a batch that was built by hand may have none
    steps = STEPS.output(rows, FRESH if steps is None else steps)
    if out is not None:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, weight, ids,
                      discount, steps])

    request.choice.weight, request.choice.ids = <float*>data(weight), <int64_t*>data(ids)
    windows.out = Outcomes(<float*>data(reward), <float*>data(discount), <uint8_t*>data(terminated),
                           <uint8_t*>data(truncated))
    windows.steps = <int32_t*>data(steps)
    windows.sums = <double*>gather.scratch(sizeof(double) + 4 * sizeof(uint32_t))
    windows.first = <uint32_t*>(windows.sums + windows.count)
    windows.last, windows.active = windows.first + windows.count, windows.first + 2 * windows.count
    windows.reached, request.choice.scratch = windows.first + 3 * windows.count, windows.sums
    request.choice.counted, request.sum_count = False, 0
    if engine.summed and windows.n_step > 1:
        _plan_sums(engine, request, gather, columns)
    plan_columns(engine, gather, columns, windows.first, 1)
    plan_states(engine, gather, states, request.frames, 1)
    plan_states(engine, gather, next_states, request.next_frames, 1)
    return Transitions(obs, action, reward, next_obs, terminated, truncated, discount, weight,
                       ids, extras, steps)


cdef object _read_transitions(Engine engine, TransitionRequest* request, const Shape* rows,
                              object out):
    cdef size_t count = request.windows.count
    if request.windows.n_step > 1:
        _need_episodes(engine)
    cdef Gather gather = Gather.create(count, 2 * engine.ring.obs_count + engine.ring.column_count)
    batch = _plan_transitions(engine, request, rows, gather, out)
    _raise_refusal(engine, read_batch(engine, resolve_transitions, request, gather,
                                      count * request.windows.n_step), request.choice.selector)
    _check_sums(engine, request)
    if out is None:
        return batch
    out.steps = batch.steps
    return out


cdef object sample(Engine engine, batch_size, n_step, gamma, beta, out):
    cdef TransitionRequest request
    cdef Shape rows
    request.windows.count = _read_batch_shape("batch_size", batch_size, &rows, &request.choice)
    request.windows.n_step = _count("n_step", n_step, 1)
    request.windows.gamma = _real("gamma", gamma, 1)
    request.choice.beta = _real("beta", beta, INFINITY)
    if out is not None and not isinstance(out, Transitions):
        raise TypeError(f"out must be a Transitions batch, got {type(out).__name__}")
    cdef Selector selector = _usual_selector(engine)
    request.choice.selector = &selector
    return _read_transitions(engine, &request, &rows, out)


cdef object get(Engine engine, ids, n_step, gamma):
    cdef cnp.ndarray wanted = to_id_list(ids)
    cdef TransitionRequest request
    cdef ById chosen = by_id(<const int64_t*>data(wanted))
    cdef Shape rows
    request.windows.count = _read_batch_shape("len(ids)", len(wanted), &rows, &request.choice)
    request.windows.n_step = _count("n_step", n_step, 1)
    request.windows.gamma = _real("gamma", gamma, 1)
    request.choice.selector, request.choice.beta = &chosen.selector, 0
    return _read_transitions(engine, &request, &rows, None)


def sample_goals(Engine engine not None, batch_size, strategy, share, achieved, gamma, beta):
    """`achieved` is the path in `next_obs` of what to copy from the other steps.

    Several batches come end to end.
    """
    cdef GoalRequest request
    cdef Choice* choice = &request.transitions.choice
    cdef Shape rows
    cdef size_t count = _read_batch_shape("batch_size", batch_size, &rows, choice)
    set_length(&rows, count)
    if not (isinstance(strategy, str) and strategy in STRATEGIES):
        raise ValueError(f"strategy must be one of {list(STRATEGIES)}, got {strategy!r}")
    cdef double picked_share = _real("share", share, 1)
    cdef Selector selector = _usual_selector(engine)
    request.transitions.windows.count, request.transitions.windows.n_step = count, 1
    request.transitions.windows.gamma = _real("gamma", gamma, 1)
    choice.beta, choice.selector = _real("beta", beta, INFINITY), &selector
    picks = pick([("next_obs", *achieved)], engine.layout.paths)["next_obs"]
    _need_episodes(engine)

    cdef Gather gather = Gather.create(count, 3 * engine.ring.obs_count + engine.ring.column_count)
    batch = _plan_transitions(engine, &request.transitions, &rows, gather, None)
    cdef list leaves = []
    reached = engine.obs.output_some(&rows, picks, FRESH, leaves)
    picked = MASK.output(&rows, FRESH)
    request.goals = Goals(count, choice.batch_size, picked_share, STRATEGIES[strategy],
                          &engine.stream, request.transitions.windows.first,
                          <uint32_t*>gather.scratch(sizeof(uint32_t)), <uint8_t*>data(picked))
    plan_states(engine, gather, leaves, request.frames, 1)
    _raise_refusal(engine, read_batch(engine, resolve_goals, &request, gather, count), &selector)
    return WithGoals(*batch._parts(), reached, picked)


cdef inline object _output_if(dict picks, Column column, const Shape* steps, object out):
    return column.output(steps, _given(out, column.name)) if picks[column.name] else None


cdef inline char* _data_if(object array) noexcept:
    return NULL if array is None else data(<cnp.ndarray>array)


cdef void _zero_masked(char* out, size_t window_bytes, size_t step_bytes, const uint8_t* mask,
                       size_t count, size_t length) noexcept nogil:
    cdef size_t window, masked
    for window in range(1, count + 1):
        masked = 0
        while not mask[window * length - 1 - masked]:  # an anchor never is
            masked += 1
        memset(out + window * window_bytes - masked * step_bytes, 0, masked * step_bytes)


cdef int _pad_with_zeros(list arrays, const Windows* windows, int step_axis, mask) except -1:
    """In place of the last step, which a window repeats where it cannot go on."""
    cdef cnp.ndarray array
    cdef char* out
    cdef size_t size, step, count = windows.count, length = windows.length
    if memchr(windows.valid, False, count * length) == NULL:
        return 0
    for array in arrays:
        if cnp.PyArray_TYPE(array) == cnp.NPY_OBJECT:
            array[~mask] = ""
            continue
        out, size = data(array), cnp.PyArray_NBYTES(array) // count
        step = size // cnp.PyArray_DIM(array, step_axis)
        if size * count < DETACH_BYTES:
            _zero_masked(out, size, step, windows.valid, count, length)
        else:
            with nogil:
                _zero_masked(out, size, step, windows.valid, count, length)
    return 0


cdef object _read_steps(Engine engine, StepRequest* request, const Shape* steps,
                        const Shape* anchors, Schema state, dict picks, object out):
    """Without `anchors` in the request, every step is one."""
    cdef Windows* windows = &request.windows
    cdef bint as_sequences = request.as_sequences
    # A step's two states are copied together, so it is a sample of its own unless in a sequence.
    cdef size_t count = windows.count * (windows.before + windows.length)
    cdef size_t each = windows.length if as_sequences else 1
    cdef Gather gather = Gather.create(count // each,
                                       2 * engine.ring.obs_count + engine.ring.column_count)
    if steps.ndim > 1:
        gather.run_length = steps.dims[steps.ndim - 1] // each
    windows.positions = <uint32_t*>gather.scratch(each * sizeof(uint32_t))

    cdef Shape obs_steps = steps[0]
    if as_sequences:
        obs_steps.dims[anchors.ndim] += 1
    cdef list states = [], next_states = [], columns = []
    obs = state.output_some(&obs_steps, picks["obs"], _given(out, "obs"), states)
    next_obs = state.output_some(steps, picks["next_obs"], _given(out, "next_obs"), next_states)
    action = engine.action.output_some(steps, picks["action"], _given(out, "action"), columns)
    extras = engine.extras.output_some(steps, picks["extras"], _given(out, "extras"), columns)
    reward = _output_if(picks, REWARD, steps, out)
    terminated = _output_if(picks, TERMINATED_FLAG, steps, out)
    truncated = _output_if(picks, TRUNCATED_FLAG, steps, out)
    ids = IDS.output(anchors if as_sequences else steps, _given(out, "ids"))
    weight = WEIGHT.output(anchors, _given(out, "weight"))
    first = None if as_sequences else MASK.output(steps, _given(out, "first"))
    mask = MASK.output(steps, _given(out, "mask"))
    if out is not None:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, ids, weight,
                      first, mask])

    request.scalars = Scalars(<float*>_data_if(reward), <uint8_t*>_data_if(terminated),
                              <uint8_t*>_data_if(truncated), <uint8_t*>_data_if(first))
    request.choice.weight, request.choice.ids = <float*>data(weight), <int64_t*>data(ids)
    request.choice.counted, windows.valid = False, <uint8_t*>data(mask)
    if windows.anchors == NULL:
        windows.anchors = windows.positions
        memset(windows.valid, True, count)
    plan_columns(engine, gather, columns, windows.positions, each)
    plan_states(engine, gather, states, request.frames, each + as_sequences)
    plan_states(engine, gather, next_states, request.next_frames, each)
    _raise_refusal(engine, read_batch(engine, resolve_steps, request, gather, count),
                   request.choice.selector)
    if not as_sequences:
        return Steps(obs, action, reward, next_obs, terminated, truncated, extras, ids, first, mask,
                     weight)
    _pad_with_zeros([*states, *columns, reward, terminated, truncated], windows, anchors.ndim, mask)
    return Sequences(obs, action, reward, terminated, truncated, mask, weight, ids, extras)


cdef object _draw_windows(Engine engine, StepRequest* request, const Shape* anchors, bint pad,
                          dict picks, object out):
    cdef Windows* windows = &request.windows
    cdef Need need = Need(0 if pad else windows.length - 1, windows.across, request.as_sequences,
                          INT32_MAX)
    if need.after >= engine.ring.capacity:
        raise _no_window(engine, need)
    if windows.before + windows.length > 1:
        _need_episodes(engine)
    cdef Shape steps = anchors[0]
    steps.ndim, steps.dims[anchors.ndim] = anchors.ndim + 1, windows.before + windows.length
    cdef Gather memory = Gather.create(windows.count, 0)
    windows.anchors = <uint32_t*>memory.scratch(sizeof(uint32_t))
    cdef Chain chain
    request.choice.selector = _chain(&chain, engine, need, memory)
    request.choice.scratch = <double*>memory.scratch(sizeof(double))
    batch = _read_steps(engine, request, &steps, anchors, engine.obs, picks, out)
    if engine.ring.header.relabelled and picks["reward"] and not batch.reward.dtype.metadata:
        batch.reward = batch.reward.view(RELABELLED)
    return batch


cdef object take(Engine engine, ids, fields, mask):
    cdef cnp.ndarray wanted = to_indexes("ids", ids)
    cdef Schema state = engine.obs
    if engine.ring.has_jpeg and type(fields) is list and fields and type(fields[-1]) is AsStored:
        state, fields = state.with_objects(fields[-1].names), fields[:-1]
    picks = pick(fields, engine.layout.paths)
    cdef Shape steps
    read_shape(&steps, (<object>wanted).shape)
    valid = None if mask is None else copied(MASK.accept(mask, &steps))
    cdef ById chosen = by_id(<const int64_t*>data(wanted))
    cdef StepRequest request
    request.windows = Windows(item_count(wanted), 0, 1, False, NULL, NULL, NULL)
    request.as_sequences, request.choice.batch_size = False, request.windows.count
    request.choice.selector, request.choice.beta = &chosen.selector, 0
    batch = _read_steps(engine, &request, &steps, &steps, state, picks, None)
    if valid is not None:
        batch.mask = valid
    return batch


cdef object sample_windows(Engine engine, batch_size, length, before, across, pad, fields, beta,
                           out):
    cdef StepRequest request
    cdef Shape anchors
    cdef size_t count = _read_batch_shape("batch_size", batch_size, &anchors, &request.choice)
    request.windows = Windows(count, _count("before", before, 0), _count("length", length, 1),
                              to_flag("across", across), NULL, NULL, NULL)
    request.choice.beta, request.as_sequences = _real("beta", beta, INFINITY), False
    if out is not None and not isinstance(out, Steps):
        raise TypeError(f"out must be a Steps batch, got {type(out).__name__}")
    return _draw_windows(engine, &request, &anchors, to_flag("pad", pad),
                         pick(fields, engine.layout.paths), out)


cdef object sample_sequences(Engine engine, batch_size, length, pad, beta):
    cdef StepRequest request
    cdef Shape anchors
    cdef size_t count = _read_batch_shape("batch_size", batch_size, &anchors, &request.choice)
    request.windows = Windows(count, 0, _count("length", length, 1), False, NULL, NULL, NULL)
    request.choice.beta, request.as_sequences = _real("beta", beta, INFINITY), True
    return _draw_windows(engine, &request, &anchors, pad, SEQUENCE_PICKS, None)


cdef object sample_ids(Engine engine, count, after, across, newest, beta):
    cdef AnchorRequest request
    cdef Shape rows
    request.count = _read_batch_shape("count", count, &rows, &request.choice)
    cdef Need need = Need(_count("after", after, 0), to_flag("across", across), False, INT32_MAX)
    if newest is not None:
        need.newest = min(to_count("newest", newest, 1), <object>INT32_MAX)
    cdef double exponent = _real("beta", beta, INFINITY)
    if need.after >= engine.ring.capacity:
        raise _no_window(engine, need)
    if need.after and not need.across:
        _need_episodes(engine)
    ids, weight = IDS.output(&rows, FRESH), WEIGHT.output(&rows, FRESH)
    cdef Gather memory = Gather.create(request.count, 0)
    cdef Chain chain
    request.anchors = <uint32_t*>memory.scratch(sizeof(uint32_t))
    request.choice = Choice(_chain(&chain, engine, need, memory),
                            <double*>memory.scratch(sizeof(double)), exponent,
                            request.choice.batch_size, False, <float*>data(weight),
                            <int64_t*>data(ids))
    _raise_refusal(engine, read_batch(engine, resolve_anchors, &request, memory, request.count),
                   request.choice.selector)
    return ids, weight


cdef object locate(Engine engine, ids):
    cdef cnp.ndarray wanted = to_indexes("ids", ids)
    shape = (<object>wanted).shape
    env, episode, step, before, after = [np.empty(shape, np.int64) for _ in range(5)]
    may_grow = np.empty(shape, bool)
    cdef size_t count = cnp.PyArray_SIZE(wanted)
    cdef Gather memory = Gather.create(count, 0)
    cdef LocateRequest request = LocateRequest(
        by_id(<const int64_t*>data(wanted)), count, <uint32_t*>memory.scratch(sizeof(uint32_t)),
        <int64_t*>data(env), <int64_t*>data(episode), <int64_t*>data(step),
        <int64_t*>data(before), <int64_t*>data(after), <uint8_t*>data(may_grow))
    _raise_refusal(engine, engine.inspect(resolve_locations, &request, count >= DETACH_STEPS),
                   &request.chosen.selector)
    return Locations(env, episode, step, before, after, may_grow)


cdef object walk(Engine engine, ids, offsets, across):
    cdef bint follows_env = to_flag("across", across)
    cdef cnp.ndarray wanted, steps
    wanted, steps = to_walks(ids, offsets)
    if not follows_env:
        _need_episodes(engine)
    rows, valid = np.empty_like(wanted), np.empty_like(wanted, bool)
    cdef size_t count = cnp.PyArray_SIZE(wanted)
    cdef Gather memory = Gather.create(count, 0)
    cdef WalkRequest request = WalkRequest(
        by_id(<const int64_t*>data(wanted)),
        Offsets(count, <uint32_t*>memory.scratch(sizeof(uint32_t)), <const int64_t*>data(steps),
                follows_env, <uint8_t*>data(valid)),
        <int64_t*>data(rows))
    _raise_refusal(engine, engine.inspect(resolve_walks, &request, count >= DETACH_STEPS),
                   &request.chosen.selector)
    return rows, valid


cdef object priorities(Engine engine, ids):
    cdef cnp.ndarray wanted = to_indexes("ids", ids), found = np.ones_like(wanted, np.float64)
    cdef size_t count = cnp.PyArray_SIZE(wanted)
    cdef Gather memory = Gather.create(count, 0)
    cdef PriorityRequest request = PriorityRequest(
        by_id(<const int64_t*>data(wanted)), count, engine.alpha or 0,
        <uint32_t*>memory.scratch(sizeof(uint32_t)), <double*>data(found))
    _raise_refusal(engine, engine.inspect(resolve_priorities, &request, count >= DETACH_STEPS),
                   &request.chosen.selector)
    return found
