# The methods of `ReplayBuffer` that draw anchors, and that copy steps just as they were stored.

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint32_t
from libc.string cimport memset

from ..read.choose.by_id cimport ById, by_id
from ..read.choose.whole_windows cimport Need
from ..read.expand.windows cimport Windows
from ..read.gather cimport Gather
from ..read.plans cimport plan_columns, plan_states, read_batch
from ..read.scalars cimport Scalars
from ..store.engine cimport Engine
from ..values.columns cimport FRESH, Column, read_shape
from ..values.shapes cimport Shape, data, set_length
from .compose cimport AnchorRequest, Choice, StepRequest, resolve_anchors, resolve_steps

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.coerce import to_count, to_flag, to_indexes
from ...batches import Steps
from ..values.picking import pick


cdef inline object _output_if(dict picks, Column column, const Shape* steps, object out):
    return column.output(steps, _given(out, column.name)) if picks[column.name] else None


cdef inline char* _data_if(object array) noexcept:
    return NULL if array is None else data(<cnp.ndarray>array)


cdef Gather _gather_for_steps(Engine engine, size_t steps):
    """Each step is a sample of its own, so that its two states are copied together."""
    return Gather.create(steps, 2 * engine.ring.obs_count + engine.ring.column_count)


cdef object _read_steps(Engine engine, StepRequest* request, Gather gather, const Shape* steps,
                        const Shape* anchors, dict picks, object out):
    cdef list states = [], next_states = [], columns = []
    obs = engine.obs.output_some(steps, picks["obs"], _given(out, "obs"), states)
    next_obs = engine.obs.output_some(steps, picks["next_obs"], _given(out, "next_obs"),
                                      next_states)
    action = engine.action.output_some(steps, picks["action"], _given(out, "action"), columns)
    extras = engine.extras.output_some(steps, picks["extras"], _given(out, "extras"), columns)
    reward = _output_if(picks, REWARD, steps, out)
    terminated = _output_if(picks, TERMINATED_FLAG, steps, out)
    truncated = _output_if(picks, TRUNCATED_FLAG, steps, out)
    ids = IDS.output(steps, _given(out, "ids"))
    weight = WEIGHT.output(anchors, _given(out, "weight"))
    first, mask = MASK.output(steps, _given(out, "first")), MASK.output(steps, _given(out, "mask"))
    if out is not None:
        _check_apart([*states, *next_states, *columns, reward, terminated, truncated, ids, weight,
                      first, mask])

    request.scalars = Scalars(<float*>_data_if(reward), <uint8_t*>_data_if(terminated),
                              <uint8_t*>_data_if(truncated), <uint8_t*>data(first))
    request.choice.weight, request.choice.ids = <float*>data(weight), <int64_t*>data(ids)
    request.choice.counted, request.windows.valid = False, <uint8_t*>data(mask)
    memset(request.windows.valid, True, gather.samples)
    plan_columns(engine, gather, columns, request.windows.positions, 1)
    plan_states(engine, gather, states, request.frames, 1)
    plan_states(engine, gather, next_states, request.next_frames, 1)
    _raise_refusal(engine, read_batch(engine, resolve_steps, request, gather, gather.samples),
                   request.choice.selector)
    return Steps(obs, action, reward, next_obs, terminated, truncated, extras, ids, first, mask,
                 weight)


@cython.auto_pickle(False)
cdef class BufferWindows(BufferSampling):
    def take(self, ids: ArrayLike, fields: Iterable[Any] | None = None, *,
             mask: ArrayLike | None = None) -> Steps:
        """The steps with the given ids, as they were stored. Arrays lead with the shape of `ids`.

        Parameters
        ----------
        ids : array of integers
        fields : list, optional
            What to copy, of "obs", "action", "reward", "next_obs", "terminated", "truncated" and
            "extras", or paths into them such as ``("obs", "pixels")``. The default is everything.
        mask : array of bool, optional
            The result's `mask`. Pass the `valid` of the `walk` that gave the ids.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        cdef Engine engine = self._open()
        cdef cnp.ndarray wanted = to_indexes("ids", ids)
        picks = pick(fields, engine.layout.paths)
        cdef Shape steps
        read_shape(&steps, (<object>wanted).shape)
        valid = None if mask is None else _copy(MASK.accept(mask, &steps))
        cdef Gather gather = _gather_for_steps(engine, cnp.PyArray_SIZE(wanted))
        cdef uint32_t* positions = <uint32_t*>gather.scratch(sizeof(uint32_t))
        cdef ById chosen = by_id(<const int64_t*>data(wanted))
        cdef StepRequest request
        request.windows = Windows(gather.samples, 0, 1, False, positions, positions, NULL)
        request.choice.selector, request.choice.beta = &chosen.selector, 0
        gather.run_length = steps.dims[steps.ndim - 1] if steps.ndim > 1 else 1
        batch = _read_steps(engine, &request, gather, &steps, &steps, picks, None)
        if valid is not None:
            batch.mask = valid
        return batch

    def sample_ids(self, count: int, *, after: int = 0, across: bool = False,
                   newest: int | None = None,
                   beta: float = 0.4) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw rows as `sample` does, and copy nothing.

        Parameters
        ----------
        count : int
        after : int
            Draw only rows that have so many live steps after them in their episode.
        across : bool
            Count the steps of the environment's later episodes too.
        newest : int, optional
            Draw only among so many of the newest rows.
        beta : float
            The exponent of the importance weights.

        Returns
        -------
        ids : int64 array
        weight : float32 array
        """
        cdef Engine engine = self._open()
        cdef AnchorRequest request
        request.count = _count("count", count, 0)
        cdef Need need = Need(_count("after", after, 0), to_flag("across", across), False,
                              INT32_MAX)
        if newest is not None:
            need.newest = min(to_count("newest", newest, 1), <object>INT32_MAX)
        cdef double exponent = _real("beta", beta, INFINITY)
        if need.after >= engine.ring.capacity:
            raise _no_window(engine, need)
        if need.after and not need.across:
            _need_episodes(engine)
        cdef Shape rows
        set_length(&rows, request.count)
        ids, weight = IDS.output(&rows, FRESH), WEIGHT.output(&rows, FRESH)
        cdef Gather memory = Gather.create(request.count, 0)
        cdef Chain chain
        request.anchors = <uint32_t*>memory.scratch(sizeof(uint32_t))
        request.choice = Choice(_chain(&chain, engine, need, memory),
                                <double*>memory.scratch(sizeof(double)), exponent, False,
                                <float*>data(weight), <int64_t*>data(ids))
        _raise_refusal(engine, read_batch(engine, resolve_anchors, &request, memory, request.count),
                       request.choice.selector)
        return ids, weight

    def sample_windows(self, batch_size: int, length: int, *, before: int = 0,
                       across: bool = False, pad: bool = False,
                       fields: Iterable[Any] | None = None, beta: float = 0.4,
                       out: Steps | None = None) -> Steps:
        """Draw rows, and copy the `length` steps that start at each, and `before` earlier ones.

        Arrays have the shape ``(batch_size, before + length, ...)``, and the rows that were drawn
        are ``ids[:, before]``. A window that would pass the oldest live row of its episode, or the
        newest, repeats that row, and there `mask` is false.

        Parameters
        ----------
        batch_size, length : int
        before : int
            History is never required, so an episode's first steps are drawn too.
        across : bool
            Follow the environment through its resets, which `first` marks.
        pad : bool
            Draw any row, and not only those that start `length` live steps.
        fields : list, optional
            What to copy, as for `take`.
        beta : float
            The exponent of the importance weights, which are one to a window.
        out : Steps, optional
            An earlier batch of the same shape and fields, whose arrays are filled and returned.
        """
        cdef Engine engine = self._open()
        cdef StepRequest request
        cdef Windows* windows = &request.windows
        windows.count = _count("batch_size", batch_size, 0)
        windows.length, windows.before = _count("length", length, 1), _count("before", before, 0)
        windows.across = to_flag("across", across)
        cdef Need need = Need(0 if to_flag("pad", pad) else windows.length - 1, windows.across,
                              False, INT32_MAX)
        request.choice.beta = _real("beta", beta, INFINITY)
        picks = pick(fields, engine.layout.paths)
        if out is not None and not isinstance(out, Steps):
            raise TypeError(f"out must be a Steps batch, got {type(out).__name__}")
        if need.after >= engine.ring.capacity:
            raise _no_window(engine, need)
        if windows.before + windows.length > 1:
            _need_episodes(engine)
        cdef Shape anchors, steps
        set_length(&anchors, windows.count)
        steps.ndim, steps.dims[0], steps.dims[1] = 2, windows.count, windows.before + windows.length
        cdef Gather memory = Gather.create(windows.count, 0)
        cdef Gather gather = _gather_for_steps(engine, windows.count * steps.dims[1])
        gather.run_length = steps.dims[1]
        windows.positions = <uint32_t*>gather.scratch(sizeof(uint32_t))
        windows.anchors = <uint32_t*>memory.scratch(sizeof(uint32_t))
        cdef Chain chain
        request.choice.selector = _chain(&chain, engine, need, memory)
        request.choice.scratch = <double*>memory.scratch(sizeof(double))
        return _read_steps(engine, &request, gather, &steps, &anchors, picks, out)
