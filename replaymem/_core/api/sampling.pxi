# The methods of `ReplayBuffer` that return batches. Each makes the arrays, and plans their gather.

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint32_t

from ..read.choose.by_id cimport ById, by_id
from ..read.choose.prioritized cimport prioritized
from ..read.choose.selector cimport EMPTY, NO_MASS, NO_WINDOW, Selector
from ..read.choose.uniform cimport uniform
from ..read.choose.whole_windows cimport WholeWindows, whole_windows
from ..read.expand.n_step cimport NStep
from ..read.expand.outcomes cimport Outcomes
from ..read.expand.runs cimport Runs
from ..read.gather cimport Gather
from ..read.plans cimport plan_columns, plan_states, read_batch
from ..store.engine cimport Engine
from ..store.ring cimport NO_MEMORY, REFUSED
from ..store.tree cimport has_leaves
from ..values.columns cimport FRESH, Column
from ..values.scalars cimport read_number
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

from ..._util.coerce import to_count, to_indexes, to_real
from ...batches import Sequences, Transitions

cdef Column WEIGHT = Column("weight", (), np.float32), DISCOUNT = Column("discount", (), np.float32)
cdef Column IDS = Column("ids", (), np.int64), MASK = Column("mask", (), bool)


cdef inline Py_ssize_t _count(str name, object value, int least) except -1:
    cdef double number
    if type(value) is int and read_number(value, &number) and least <= number <= INT32_MAX:
        return <Py_ssize_t>number
    return to_count(name, value, least, INT32_MAX)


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
        for earlier in range(index):
            other = <cnp.ndarray>arrays[earlier]
            if (data(one) < data(other) + cnp.PyArray_NBYTES(other)
                    and data(other) < data(one) + cnp.PyArray_NBYTES(one)):
                raise ValueError("out: two of its arrays share memory")
    return 0


cdef int _raise_refusal(Engine engine, int64_t status, Selector* selector) except -1:
    if status == EMPTY:
        raise ValueError("cannot sample from an empty buffer")
    if status == NO_MASS:
        raise ValueError("cannot sample: every row has priority 0")
    if status == NO_MEMORY:
        raise MemoryError("not enough memory to list the sequences")
    if status == NO_WINDOW:
        raise _no_window(engine, (<WholeWindows*>selector).length)
    if status == REFUSED:
        refused, counters = (<ById*>selector).refused, engine.counters()
        fate = "has been evicted" if 0 <= refused < counters["tail"] else "was never issued"
        raise ValueError(f"ids holds {refused}, which {fate}; "
                         f"the live ids are range({counters['tail']}, {counters['head']})")
    return 0


cdef object _no_window(Engine engine, size_t length):
    priority = "" if engine.alpha is None else " that start at a priority above 0"
    return ValueError(f"no episode in the buffer has {length} consecutive steps{priority}; "
                      "use a smaller length, or pad=True")


cdef object _read_transitions(Engine engine, TransitionRequest* request, object out):
    cdef NStep* windows = &request.windows
    cdef Shape rows
    set_length(&rows, windows.count)
    cdef list states = [], next_states = [], columns = []
    obs = engine.obs.output(&rows, _given(out, "obs"), states)
    next_obs = engine.obs.output(&rows, _given(out, "next_obs"), next_states)
    action = engine.action.output(&rows, _given(out, "action"), columns)
    extras = engine.extras.output(&rows, _given(out, "extras"), columns)
    reward, terminated, truncated, weight, ids = _new_scalars(
        &windows.out, &rows, &request.choice, &rows, out)
    discount = DISCOUNT.output(&rows, _given(out, "discount"))
    if out is not None:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, weight, ids,
                      discount])

    cdef Gather gather = Gather.create(windows.count, 2 * len(states) + len(columns))
    windows.discount = <float*>data(discount)
    windows.sums = <double*>gather.scratch(sizeof(double) + 4 * sizeof(uint32_t))
    windows.first = <uint32_t*>(windows.sums + windows.count)
    windows.last, windows.active = windows.first + windows.count, windows.first + 2 * windows.count
    windows.reached, request.choice.scratch = windows.first + 3 * windows.count, windows.sums
    plan_columns(engine, gather, columns, windows.first, 1)
    plan_states(engine, gather, states, request.frames, 1)
    plan_states(engine, gather, next_states, request.next_frames, 1)
    cdef int64_t status = read_batch(engine, resolve_transitions, request, gather,
                                     windows.count * windows.n_step)
    _raise_refusal(engine, status, request.choice.selector)
    if out is not None:
        return out
    return Transitions(obs, action, reward, next_obs, terminated, truncated, discount, weight,
                       ids, extras)


cdef object _read_sequences(Engine engine, SequenceRequest* request, bint pad):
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
    runs.anchors = <uint32_t*>gather.scratch((3 + runs.length) * sizeof(uint32_t))
    runs.positions = runs.anchors + 3 * runs.count
    cdef Selector any_row = _usual_selector(engine)
    cdef WholeWindows whole = whole_windows(&any_row, runs.length, runs.anchors + runs.count,
                                            runs.count)
    request.choice.selector = &any_row if pad else &whole.selector
    request.choice.scratch = <double*>gather.scratch(sizeof(double))
    plan_columns(engine, gather, columns, runs.positions, runs.length)
    plan_states(engine, gather, states, request.frames, runs.length + 1)
    cdef int64_t status = read_batch(engine, resolve_sequences, request, gather,
                                     runs.count * runs.length)
    _raise_refusal(engine, status, request.choice.selector)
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
        cdef bint pads = pad
        request.choice.beta = _real("beta", beta, INFINITY)
        if request.runs.length > engine.ring.capacity and not pads:
            raise _no_window(engine, request.runs.length)
        return _read_sequences(engine, &request, pads)
