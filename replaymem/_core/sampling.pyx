"""The methods of `ReplayBuffer` that read rows: each plans a gather for the engine to run."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint32_t

from .adding cimport BufferAdding
from .arrays cimport Shape, data, set_length
from .column cimport FRESH, Column
from .engine cimport NO_MEMORY, REFUSED, Engine
from .gather cimport Gather
from .priorities cimport update_priorities
from .resolve cimport (
    Indexes,
    Scalars,
    SequenceRequest,
    TransitionRequest,
    resolve_sequences,
    resolve_transitions,
)
from .scalars cimport read_number
from .select cimport EMPTY, NO_MASS, NO_WINDOW
from .storage cimport Storage

import numpy as np

from .batches import Sequences, Transitions
from .coerce import to_count, to_indexes, to_real

cnp.import_array()

cdef Column REWARD = Column("reward", (), np.float32), WEIGHT = Column("weight", (), np.float32)
cdef Column DISCOUNT = Column("discount", (), np.float32), IDS = Column("ids", (), np.int64)
cdef Column TERMINATED = Column("terminated", (), bool), TRUNCATED = Column("truncated", (), bool)
cdef Column MASK = Column("mask", (), bool)

cdef enum:
    DETACH_STEPS = 1 << 14  # following this many links is worth releasing the GIL for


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


cdef tuple _new_scalars(Scalars* scalars, const Shape* steps, const Shape* rows, object out):
    reward = REWARD.output(steps, _given(out, "reward"))
    terminated = TERMINATED.output(steps, _given(out, "terminated"))
    truncated = TRUNCATED.output(steps, _given(out, "truncated"))
    weight, ids = WEIGHT.output(rows, _given(out, "weight")), IDS.output(rows, _given(out, "ids"))
    scalars[0] = Scalars(<float*>data(reward), <uint8_t*>data(terminated),
                         <uint8_t*>data(truncated), <float*>data(weight), <int64_t*>data(ids))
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


cdef int _plan_states(Engine engine, Gather gather, list arrays, Indexes* frames,
                      size_t states) except -1:
    cdef Column column
    cdef int key
    for key in range(engine.ring.key_count):
        column = <Column>engine.keys[key]
        frames[key] = <uint32_t*>gather.scratch(states * column.format.depth * sizeof(uint32_t))
        gather.add(&column.format, engine.ring.keys[key].contents, column.format.size, frames[key],
                   states, data(<cnp.ndarray>arrays[key]))
        if engine.ring.keys[key].chunks != NULL:
            gather.unpack_last(engine.ring.keys + key)
    return 0


cdef int _plan_columns(Engine engine, Gather gather, list arrays, const uint32_t* positions,
                       size_t steps) except -1:
    cdef int index
    for index in range(engine.ring.column_count):
        gather.add(&(<Column>engine.columns[index]).format,
                   engine.ring.rows + engine.ring.columns[index].offset, engine.ring.stride,
                   positions, steps, data(<cnp.ndarray>arrays[index]))
    return 0


cdef int _raise_refusal(int64_t status) except -1:
    if status == EMPTY:
        raise ValueError("cannot sample from an empty buffer")
    if status == NO_MASS:
        raise ValueError("cannot sample: every row has priority 0")
    if status == NO_MEMORY:
        raise MemoryError("not enough memory to list the sequences")
    return 0


cdef object _read_transitions(Storage storage, TransitionRequest* request, object out):
    cdef Engine engine = storage.engine
    cdef Shape rows
    set_length(&rows, request.count)
    cdef list states = [], next_states = [], columns = []
    obs = storage.obs.output(&rows, _given(out, "obs"), states)
    next_obs = storage.obs.output(&rows, _given(out, "next_obs"), next_states)
    action = storage.action.output(&rows, _given(out, "action"), columns)
    extras = storage.extras.output(&rows, _given(out, "extras"), columns)
    reward, terminated, truncated, weight, ids = _new_scalars(&request.out, &rows, &rows, out)
    discount = DISCOUNT.output(&rows, _given(out, "discount"))
    if out is not None:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, weight, ids,
                      discount])

    cdef Gather gather = Gather.create(request.count, 2 * len(states) + len(columns))
    request.stream, request.discount = &engine.stream, <float*>data(discount)
    request.sums = <double*>gather.scratch(sizeof(double) + 4 * sizeof(uint32_t))
    request.first = <uint32_t*>(request.sums + request.count)
    request.last, request.active = request.first + request.count, request.first + 2 * request.count
    request.reached = request.first + 3 * request.count
    _plan_columns(engine, gather, columns, request.first, 1)
    _plan_states(engine, gather, states, request.frames, 1)
    _plan_states(engine, gather, next_states, request.next_frames, 1)
    cdef int64_t status = engine.read(resolve_transitions, request, gather,
                                      request.count * request.n_step >= DETACH_STEPS)
    if status == REFUSED:
        counters = engine.counters()
        fate = "has been evicted" if 0 <= request.refused_id < counters["tail"] else (
            "was never issued")
        raise ValueError(f"ids holds {request.refused_id}, which {fate}; "
                         f"the live ids are range({counters['tail']}, {counters['head']})")
    _raise_refusal(status)
    if out is not None:
        return out
    return Transitions(obs, action, reward, next_obs, terminated, truncated, discount, weight,
                       ids, extras)


cdef object _read_sequences(Storage storage, SequenceRequest* request):
    cdef Engine engine = storage.engine
    cdef size_t count = request.windows.count, length = request.windows.length
    cdef Shape rows, steps, obs_steps
    set_length(&rows, count)
    steps.ndim, steps.dims[0], steps.dims[1] = 2, count, length
    obs_steps.ndim, obs_steps.dims[0], obs_steps.dims[1] = 2, count, length + 1
    cdef list states = [], columns = []
    obs = storage.obs.output(&obs_steps, FRESH, states)
    action = storage.action.output(&steps, FRESH, columns)
    extras = storage.extras.output(&steps, FRESH, columns)
    reward, terminated, truncated, weight, ids = _new_scalars(&request.out, &steps, &rows, None)
    mask = MASK.output(&steps, FRESH)

    cdef Gather gather = Gather.create(count, len(states) + len(columns))
    request.stream, request.mask = &engine.stream, <uint8_t*>data(mask)
    request.windows.targets = <double*>gather.scratch(sizeof(double))
    request.windows.starts = <uint32_t*>gather.scratch((2 + length) * sizeof(uint32_t))
    request.windows.pending = request.windows.starts + count
    request.windows.positions = request.windows.starts + 2 * count
    _plan_columns(engine, gather, columns, request.windows.positions, length)
    _plan_states(engine, gather, states, request.frames, length + 1)
    cdef int64_t status = engine.read(resolve_sequences, request, gather,
                                      count * length >= DETACH_STEPS)
    if status == NO_WINDOW:
        raise _no_window(engine, length)
    _raise_refusal(status)
    return Sequences(obs, action, reward, terminated, truncated, mask, weight, ids, extras)


cdef object _no_window(Engine engine, size_t length):
    priority = "" if engine.alpha is None else " that start at a priority above 0"
    return ValueError(f"no episode in the buffer has {length} consecutive steps{priority}; "
                      "use a smaller length, or pad=True")


@cython.auto_pickle(False)
cdef class BufferCore(BufferAdding):
    def sample(self, batch_size, n_step=1, gamma=0.99, beta=0.4, out=None):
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
        request.count, request.wanted = _count("batch_size", batch_size, 0), NULL
        request.n_step, request.gamma = _count("n_step", n_step, 1), _real("gamma", gamma, 1)
        request.beta = _real("beta", beta, INFINITY)
        if out is not None and not isinstance(out, Transitions):
            raise TypeError(f"out must be a Transitions batch, got {type(out).__name__}")
        return _read_transitions(self._open(), &request, out)

    def get(self, ids, n_step=1, gamma=0.99):
        """The transitions with the given ids, as `sample` would give them, with weight 1."""
        cdef cnp.ndarray wanted = to_indexes("ids", ids)
        if cnp.PyArray_NDIM(wanted) != 1:
            raise ValueError(f"ids has shape {(<object>wanted).shape}, expected (count,)")
        cdef TransitionRequest request
        request.count, request.wanted = _count("len(ids)", len(wanted), 0), <int64_t*>data(wanted)
        request.n_step, request.gamma = _count("n_step", n_step, 1), _real("gamma", gamma, 1)
        request.beta = 0
        return _read_transitions(self._open(), &request, None)

    def sample_sequences(self, batch_size, length, pad=False, beta=0.4):
        """Draw runs of `length` consecutive steps, none of which crosses an episode's end.

        Every such run is equally likely, or with priorities as likely as its first step.
        With `pad=True` any step can start one, and zeros fill it past its episode's end.

        Returns
        -------
        Sequences
        """
        cdef Storage storage = self._open()
        cdef SequenceRequest request
        request.windows.count = _count("batch_size", batch_size, 0)
        request.windows.length, request.windows.pad = _count("length", length, 1), pad
        request.beta = _real("beta", beta, INFINITY)
        if request.windows.length > storage.engine.ring.capacity and not request.windows.pad:
            raise _no_window(storage.engine, request.windows.length)
        return _read_sequences(storage, &request)

    def update_priorities(self, ids, priorities):
        """Set the priorities of rows. Of repeated ids the last wins.

        An id that has been evicted is ignored, and counted in ``stats()["stale_updates"]``.
        A priority that is negative or not finite refuses the whole call.
        """
        update_priorities(self._open().engine, ids, priorities)
