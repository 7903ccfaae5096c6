# The methods of `ReplayBuffer` that answer from the index of episodes.

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t

from ..read.choose.by_id cimport ById, by_id
from ..read.choose.selector cimport name_rows
from ..read.expand.offsets cimport Offsets, expand_offsets
from ..read.gather cimport Gather
from ..read.plans cimport DETACH_STEPS
from ..store.engine cimport Engine
from ..store.episodes cimport Episode, Index, episode_of, step_of, steps_after, steps_before
from ..store.ring cimport Ring, is_known, is_open
from ..values.shapes cimport data

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._util.coerce import to_flag, to_indexes, to_walks
from ...batches import Locations


cdef struct LocateRequest:
    ById chosen
    size_t count
    uint32_t* positions  # scratch
    int64_t* env
    int64_t* episode
    int64_t* step
    int64_t* before
    int64_t* after
    uint8_t* open

cdef struct WalkRequest:
    ById chosen
    Offsets offsets
    int64_t* ids


cdef int64_t _locate(Ring* ring, void* pointer) noexcept nogil:
    cdef LocateRequest* request = <LocateRequest*>pointer
    cdef const Index* index = &ring.index
    cdef const Episode* episode
    cdef uint32_t position
    cdef size_t entry
    cdef int status = request.chosen.selector.choose(
        &request.chosen.selector, ring, request.positions, NULL, request.count)
    for entry in range(0 if status else request.count):
        position = request.positions[entry]
        episode = episode_of(index, position)
        request.env[entry] = <int64_t>episode.track - 1 if is_known(ring, position) else -1
        request.episode[entry], request.step[entry] = episode.first_id, step_of(index, position)
        request.before[entry] = steps_before(index, position)
        request.after[entry] = steps_after(index, position)
        request.open[entry] = is_open(ring, position)
    return status


cdef int64_t _walk(Ring* ring, void* pointer) noexcept nogil:
    cdef WalkRequest* request = <WalkRequest*>pointer
    cdef Offsets* offsets = &request.offsets
    cdef int status = request.chosen.selector.choose(
        &request.chosen.selector, ring, offsets.positions, NULL, offsets.count)
    if status:
        return status
    expand_offsets(ring, offsets)
    return name_rows(ring, offsets.positions, request.ids, offsets.count)


@cython.auto_pickle(False)
cdef class BufferCore(BufferUpdating):
    def locate(self, ids: ArrayLike) -> Locations:
        """Say which environment and episode each row is of, and how far along it lies.

        `ids` may have any shape, and each array of the result has the same.

        Raises
        ------
        ValueError
            If an id has been evicted or was never issued.
        """
        cdef cnp.ndarray wanted = to_indexes("ids", ids)
        cdef Engine engine = self._open()
        shape = (<object>wanted).shape
        env, episode, step, before, after = [np.empty(shape, np.int64) for _ in range(5)]
        may_grow = np.empty(shape, bool)
        cdef size_t count = cnp.PyArray_SIZE(wanted)
        cdef Gather memory = Gather.create(count, 0)
        cdef LocateRequest request = LocateRequest(
            by_id(<const int64_t*>data(wanted)), count, <uint32_t*>memory.scratch(sizeof(uint32_t)),
            <int64_t*>data(env), <int64_t*>data(episode), <int64_t*>data(step),
            <int64_t*>data(before), <int64_t*>data(after), <uint8_t*>data(may_grow))
        _raise_refusal(engine, engine.inspect(_locate, &request, count >= DETACH_STEPS),
                       &request.chosen.selector)
        return Locations(env, episode, step, before, after, may_grow)

    def walk(self, ids: ArrayLike, offsets: ArrayLike, *,
             across: bool = False) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Find the rows that lie `offsets` steps later in their episodes, or earlier if negative.

        The cost does not grow with the offsets.

        Parameters
        ----------
        ids, offsets : arrays of integers
            They are broadcast against each other.
        across : bool
            Follow the environment through its resets. The episodes of `add_episode` follow one
            another, as if they were of one more environment.

        Returns
        -------
        rows : int64 array
            The ids that were reached. A walk that would pass the oldest live row, or the newest,
            stops at that row.
        valid : bool array
            False where it had to stop.
        """
        cdef bint follows_env = to_flag("across", across)
        cdef Engine engine = self._open()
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
        _raise_refusal(engine, engine.inspect(_walk, &request, count >= DETACH_STEPS),
                       &request.chosen.selector)
        return rows, valid
