# What `hindsight` asks of a buffer: transitions and their new goals, in one atomic read.

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint32_t

from ..read.choose.selector cimport Selector
from ..read.expand.goals cimport EPISODE, FINAL, FUTURE, Goals
from ..read.gather cimport Gather
from ..read.plans cimport plan_states, read_batch
from ..store.engine cimport Engine
from ..values.columns cimport FRESH
from ..values.shapes cimport Shape, data, set_length
from .compose cimport GoalRequest, resolve_goals

from ...batches import WithGoals
from ..values.picking import pick

cdef dict STRATEGIES = {"future": FUTURE, "final": FINAL, "episode": EPISODE}


@cython.auto_pickle(False)
cdef class BufferGoals(BufferWindows):
    def _sample_goals(self, batch_size, *, strategy, share, achieved, gamma, beta):
        """`achieved` is the path in `next_obs` of what to copy from the other steps."""
        cdef Engine engine = self._open()
        cdef GoalRequest request
        cdef size_t count = _count("batch_size", batch_size, 0)
        if not (isinstance(strategy, str) and strategy in STRATEGIES):
            raise ValueError(f"strategy must be one of {list(STRATEGIES)}, got {strategy!r}")
        cdef double picked_share = _real("share", share, 1)
        cdef Selector selector = _usual_selector(engine)
        request.transitions.windows.count, request.transitions.windows.n_step = count, 1
        request.transitions.windows.gamma = _real("gamma", gamma, 1)
        request.transitions.choice.beta = _real("beta", beta, INFINITY)
        request.transitions.choice.selector = &selector
        picks = pick([("next_obs", *achieved)], engine.layout.paths)["next_obs"]
        _need_episodes(engine)

        cdef Gather gather = Gather.create(
            count, 3 * engine.ring.obs_count + engine.ring.column_count)
        batch = _plan_transitions(engine, &request.transitions, gather, None)
        cdef Shape rows
        cdef list leaves = []
        set_length(&rows, count)
        reached = engine.obs.output_some(&rows, picks, FRESH, leaves)
        picked = MASK.output(&rows, FRESH)
        request.goals = Goals(count, picked_share, STRATEGIES[strategy], &engine.stream,
                              request.transitions.windows.first,
                              <uint32_t*>gather.scratch(sizeof(uint32_t)), <uint8_t*>data(picked))
        plan_states(engine, gather, leaves, request.frames, 1)
        _raise_refusal(engine, read_batch(engine, resolve_goals, &request, gather, count),
                       &selector)
        return WithGoals(*batch._parts(), reached, picked)
