# The methods of `ReplayBuffer` that return transitions and sequences. Each makes the arrays, and
# plans their gather.

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t

from ..read.choose.by_id cimport ById, by_id
from ..read.choose.newest cimport Newest, newest_of
from ..read.choose.prioritized cimport prioritized
from ..read.choose.selector cimport EMPTY, NO_MASS, NO_WINDOW, Selector
from ..read.choose.uniform cimport uniform
from ..read.choose.whole_windows cimport Need, WholeWindows, whole_windows
from ..read.expand.n_step cimport NStep
from ..read.expand.outcomes cimport Outcomes
from ..read.expand.runs cimport Runs
from ..read.expand.sums cimport Sum
from ..read.gather cimport Gather
from ..read.plans cimport plan_columns, plan_states, read_batch
from ..store.continuity cimport may_be_broken, percent_broken
from ..store.engine cimport Engine
from ..store.ring cimport NO_MEMORY, REFUSED
from ..store.tree cimport has_leaves
from ..values.columns cimport FRESH, Column
from ..values.shapes cimport Shape, data, set_length
from .compose cimport (
    Choice,
    SequenceRequest,
    TransitionRequest,
    resolve_sequences,
    resolve_transitions,
)

import numpy as np
from numpy.typing import ArrayLike

from ..._util.coerce import to_indexes
from ..._util.errors import NothingToDrawError
from ...batches import Listing, Sequences, Transitions

cdef Column WEIGHT = Column("weight", (), np.float32), DISCOUNT = Column("discount", (), np.float32)
cdef Column IDS = Column("ids", (), np.int64), MASK = Column("mask", (), bool)
cdef Column STEPS = Column("steps", (), np.int32)
# A float32 whose mark stays on a clip's rewards, so that no study takes them for the truth.
cdef object RELABELLED = np.dtype(np.float32, metadata={"relabelled": True})

# The selectors of one draw, each of which draws from the one before it.
cdef struct Chain:
    Selector usual
    Newest newest
    WholeWindows whole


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


cdef tuple _new_scalars(Outcomes* outcomes, const Shape* steps, Choice* choice, const Shape* rows,
                        object out):
    reward = REWARD.output(steps, _given(out, "reward"))
    terminated = TERMINATED_FLAG.output(steps, _given(out, "terminated"))
    truncated = TRUNCATED_FLAG.output(steps, _given(out, "truncated"))
    weight, ids = WEIGHT.output(rows, _given(out, "weight")), IDS.output(rows, _given(out, "ids"))
    outcomes[0] = Outcomes(<float*>data(reward), <uint8_t*>data(terminated),
                           <uint8_t*>data(truncated))
    choice.weight, choice.ids = <float*>data(weight), <int64_t*>data(ids)
    return reward, terminated, truncated, weight, ids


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


cdef uint32_t* _indexes_in(cnp.ndarray array, size_t count) except NULL:
    if (array is None or not cnp.PyArray_ISCARRAY(array)
            or <size_t>cnp.PyArray_NBYTES(array) != count * sizeof(uint32_t)):
        raise ValueError("a listing's array does not fit")
    return <uint32_t*>data(array)


cdef object _plan_listing(Engine engine, TransitionRequest* request, Gather gather, object out,
                          const Shape* rows):
    cdef size_t frames, count = request.windows.count
    cdef int field
    request.windows.first = _indexes_in(out.action, count)
    for field in range(engine.ring.obs_count):
        frames = count * engine.ring.frames[field].depth
        request.frames[field] = _indexes_in(out.obs[field], 2 * frames)
        request.next_frames[field] = request.frames[field] + frames
    cdef list columns = [None] * engine.ring.column_count
    if engine.summed and request.windows.n_step > 1:
        for index in engine.summed:
            columns[index] = (<Column>engine.row_columns[index]).output(rows, out.extras[index])
        _plan_sums(engine, request, gather, columns)
    return out


cdef object _plan_transitions(Engine engine, TransitionRequest* request, Gather gather, object out):
    """Returns the batch that the request will fill."""
    cdef NStep* windows = &request.windows
    cdef Shape rows
    set_length(&rows, windows.count)
    cdef list states = [], next_states = [], columns = []
    request.copies = type(out) is not Listing
    if request.copies:
        obs = engine.obs.output(&rows, _given(out, "obs"), states)
        next_obs = engine.obs.output(&rows, _given(out, "next_obs"), next_states)
        action = engine.action.output(&rows, _given(out, "action"), columns)
        extras = engine.extras.output(&rows, _given(out, "extras"), columns)
    reward, terminated, truncated, weight, ids = _new_scalars(
        &windows.out, &rows, &request.choice, &rows, out)
    discount = DISCOUNT.output(&rows, _given(out, "discount"))
    steps = _given(out, "steps")  # a batch that was built by hand may have none
    steps = STEPS.output(&rows, FRESH if steps is None else steps)
    if out is not None and request.copies:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, weight, ids,
                      discount, steps])

    windows.discount, windows.steps = <float*>data(discount), <int32_t*>data(steps)
    windows.sums = <double*>gather.scratch(sizeof(double) + 4 * sizeof(uint32_t))
    windows.first = <uint32_t*>(windows.sums + windows.count)
    windows.last, windows.active = windows.first + windows.count, windows.first + 2 * windows.count
    windows.reached, request.choice.scratch = windows.first + 3 * windows.count, windows.sums
    request.choice.counted, request.sum_count = False, 0
    if not request.copies:
        return _plan_listing(engine, request, gather, out, &rows)
    if engine.summed and windows.n_step > 1:
        _plan_sums(engine, request, gather, columns)
    plan_columns(engine, gather, columns, windows.first, 1)
    plan_states(engine, gather, states, request.frames, 1)
    plan_states(engine, gather, next_states, request.next_frames, 1)
    return Transitions(obs, action, reward, next_obs, terminated, truncated, discount, weight,
                       ids, extras, steps)


cdef object _read_transitions(Engine engine, TransitionRequest* request, object out):
    cdef size_t count = request.windows.count
    if request.windows.n_step > 1:
        _need_episodes(engine)
    cdef Gather gather = Gather.create(count, 2 * engine.ring.obs_count + engine.ring.column_count)
    batch = _plan_transitions(engine, request, gather, out)
    _raise_refusal(engine, read_batch(engine, resolve_transitions, request, gather,
                                      count * request.windows.n_step), request.choice.selector)
    _check_sums(engine, request)
    if out is None:
        return batch
    out.steps = batch.steps
    return out


cdef object _read_sequences(Engine engine, SequenceRequest* request, Need need):
    cdef Runs* runs = &request.runs
    cdef Shape rows, steps, obs_steps
    set_length(&rows, runs.count)
    steps.ndim, steps.dims[0], steps.dims[1] = 2, runs.count, runs.length
    obs_steps.ndim, obs_steps.dims[0], obs_steps.dims[1] = 2, runs.count, runs.length + 1
    cdef list states = [], columns = []
    obs = engine.obs.output(&obs_steps, FRESH, states)
    action = engine.action.output(&steps, FRESH, columns)
    extras = engine.extras.output(&steps, FRESH, columns)
    reward, terminated, truncated, weight, ids = _new_scalars(
        &runs.out, &steps, &request.choice, &rows, None)
    mask = MASK.output(&steps, FRESH)

    cdef Gather gather = Gather.create(runs.count, len(states) + len(columns))
    runs.mask = <uint8_t*>data(mask)
    runs.anchors = <uint32_t*>gather.scratch((1 + runs.length) * sizeof(uint32_t))
    runs.positions = runs.anchors + runs.count
    cdef Chain chain
    request.choice.selector = _chain(&chain, engine, need, gather)
    request.choice.counted = False
    request.choice.scratch = <double*>gather.scratch(sizeof(double))
    plan_columns(engine, gather, columns, runs.positions, runs.length)
    plan_states(engine, gather, states, request.frames, runs.length + 1)
    cdef int64_t status = read_batch(engine, resolve_sequences, request, gather,
                                     runs.count * runs.length)
    _raise_refusal(engine, status, request.choice.selector)
    if engine.ring.header.relabelled:
        reward = reward.view(RELABELLED)
    return Sequences(obs, action, reward, terminated, truncated, mask, weight, ids, extras)


@cython.auto_pickle(False)
cdef class BufferSampling(BufferAdding):
    def sample(self, batch_size: int, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4,
               out: Transitions | None = None) -> Transitions:
        """Draw transitions with replacement: uniformly, or by priority if `alpha` is set.

        Parameters
        ----------
        batch_size : int
        n_step : int
            Sum up to this many discounted rewards. The window stops early at the end of an
            episode, or at its newest step.
        gamma : float
            The discount of one step, from 0 to 1.
        beta : float
            The exponent of the importance weights. It matters only with priorities.
        out : Transitions, optional
            An earlier batch of the same size, to fill and return.

        Returns
        -------
        Transitions
            The learning target is ``reward + discount * value(next_obs)``.
        """
        cdef TransitionRequest request
        request.windows.count = _count("batch_size", batch_size, 0)
        request.windows.n_step = _count("n_step", n_step, 1)
        request.windows.gamma = _real("gamma", gamma, 1)
        request.choice.beta = _real("beta", beta, INFINITY)
        if out is not None and not isinstance(out, Transitions):
            raise TypeError(f"out must be a Transitions batch, got {type(out).__name__}")
        cdef Engine engine = self._open()
        cdef Selector selector = _usual_selector(engine)
        request.choice.selector = &selector
        return _read_transitions(engine, &request, out)

    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions:
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
        cdef cnp.ndarray wanted = to_indexes("ids", ids)
        if cnp.PyArray_NDIM(wanted) != 1:
            raise ValueError(f"ids has shape {(<object>wanted).shape}, expected (count,)")
        cdef TransitionRequest request
        cdef ById chosen = by_id(<const int64_t*>data(wanted))
        request.windows.count = _count("len(ids)", len(wanted), 0)
        request.windows.n_step = _count("n_step", n_step, 1)
        request.windows.gamma = _real("gamma", gamma, 1)
        request.choice.selector, request.choice.beta = &chosen.selector, 0
        return _read_transitions(self._open(), &request, None)

    def sample_sequences(self, batch_size: int, length: int, pad: bool = False,
                         beta: float = 0.4) -> Sequences:
        """Draw runs of `length` consecutive steps, none of which crosses an episode's end.

        Every such run is equally likely, or with priorities as likely as its first step.
        With `pad=True` any step can start one, and zeros fill it past its episode's end.

        Returns
        -------
        Sequences
        """
        cdef Engine engine = self._open()
        cdef SequenceRequest request
        request.runs.count = _count("batch_size", batch_size, 0)
        request.runs.length = _count("length", length, 1)
        cdef Need need = Need(0 if pad else request.runs.length - 1, False, True, INT32_MAX)
        request.choice.beta = _real("beta", beta, INFINITY)
        if need.after >= engine.ring.capacity:
            raise _no_window(engine, need)
        if request.runs.length > 1:
            _need_episodes(engine)
        return _read_sequences(engine, &request, need)
