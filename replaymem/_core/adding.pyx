"""The methods of `ReplayBuffer` that add rows. Each checks everything before it writes."""

cimport cython
cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs, isfinite
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memset

from .arrays cimport Shape, data, set_length
from .column cimport DETACH_BYTES, Column
from .engine cimport NO_MEMORY, REFUSED, Operation
from .ring cimport (
    TERMINATED,
    TRUNCATED,
    Ring,
    Steps,
    append_episode,
    append_to_lane,
    clear_ring,
    position_of,
    row_at,
)
from .room cimport make_room, make_room_for_episode
from .scalars cimport is_false, is_true, read_number
from .schema cimport stored_bytes
from .storage cimport BufferBase, Storage

import numpy as np

from .coerce import to_count, to_indexes, to_numbers

cnp.import_array()

cdef Column REWARD = Column("reward", (), np.float32)
cdef Column TERMINATED_FLAG = Column("terminated", (), bool)
cdef Column TRUNCATED_FLAG = Column("truncated", (), bool)
cdef object ZERO = 0
cdef Shape ONE_STEP
ONE_STEP.ndim = 0

cdef struct Addition:
    const uint8_t* terminated
    const uint8_t* truncated
    const int64_t* lanes  # NULL: step i goes to lane i
    Steps steps

cdef struct Lanes:
    size_t first, count

cdef struct Relabelling:
    int64_t first, count
    const float* rewards


cdef int64_t _add_to_lanes(Ring* ring, void* request) noexcept nogil:
    cdef const Addition* addition = <Addition*>request
    cdef Py_ssize_t index
    if not make_room(ring, 2 * addition.steps.count):
        return NO_MEMORY
    for index in range(addition.steps.count):
        append_to_lane(
            ring, &addition.steps, index,
            index if addition.lanes == NULL else addition.lanes[index],
            (TERMINATED if addition.terminated[index] else 0)
            | (TRUNCATED if addition.truncated[index] else 0))
    return 0


cdef int64_t _add_episode(Ring* ring, void* request) noexcept nogil:
    cdef Addition* addition = <Addition*>request
    cdef uint32_t flags = TERMINATED if addition.terminated[0] else TRUNCATED
    if not make_room_for_episode(ring, &addition.steps):
        return NO_MEMORY
    return REFUSED if append_episode(ring, &addition.steps, flags) < 0 else 0


cdef int64_t _end_episodes(Ring* ring, void* request) noexcept nogil:
    memset(ring.lanes + (<Lanes*>request).first, 0, (<Lanes*>request).count * sizeof(int64_t))
    return 0


cdef int64_t _clear(Ring* ring, void* unused) noexcept nogil:
    clear_ring(ring)
    return 0


cdef int64_t _relabel(Ring* ring, void* request) noexcept nogil:
    cdef const Relabelling* change = <Relabelling*>request
    cdef int64_t id
    for id in range(max(change.first, ring.header.tail),
                    min(change.first + change.count, ring.header.head)):
        row_at(ring, position_of(ring, id)).reward = change.rewards[id - change.first]
    return 0


cdef inline cnp.ndarray _copy(cnp.ndarray array):
    return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)


cdef inline const char* _bytes(object array, object column, size_t rows) except NULL:
    # Converting a later argument can run any code, and that can resize an earlier one.
    if <size_t>cnp.PyArray_NBYTES(<cnp.ndarray>array) != rows * (<Column>column).size:
        raise ValueError(f"{column.name} was resized while it was being added")
    return data(<cnp.ndarray>array)


cdef int _point_at(Steps* steps, Storage storage, list leaves, size_t state_rows) except -1:
    """`leaves` holds the arrays of the states, the columns and any next states, in order."""
    cdef tuple keys = storage.engine.keys, columns = storage.engine.columns
    cdef Py_ssize_t index, first_next = len(keys) + len(columns)
    for index in range(len(keys)):
        steps.states[index] = _bytes(leaves[index], keys[index], state_rows)
    for index in range(len(columns)):
        steps.columns[index] = _bytes(leaves[len(keys) + index], columns[index], steps.count)
    for index in range(len(leaves) - first_next):
        steps.next_states[index] = _bytes(leaves[first_next + index], keys[index], steps.count)
    return 0


cdef inline int _write(Storage storage, Operation operation, Addition* addition) except -1:
    cdef bint slow = (addition.steps.count * storage.engine.step_bytes >= DETACH_BYTES
                      or storage.engine.ring.backing.on_disk)
    if storage.engine.write(operation, addition, slow) == REFUSED:
        raise RuntimeError("obs changed while it was being added, so only some steps were")
    return 0


cdef list _accept(Storage storage, obs, const Shape* obs_rows, action, extras, const Shape* rows):
    cdef list leaves = []
    storage.obs.accept(obs, obs_rows, leaves)
    storage.action.accept(action, rows, leaves)
    storage.extras.accept(extras, rows, leaves)
    return leaves


cdef inline list _accept_steps(Storage storage, Steps* steps, const Shape* rows, obs, action,
                               next_obs, extras):
    """Point `steps` at the values. Returns any copies, which must outlive the write."""
    if extras is None and storage.engine.ring.column_count == 1:
        steps.states[0] = stored_bytes(storage.obs, obs, rows)
        steps.next_states[0] = stored_bytes(storage.obs, next_obs, rows)
        steps.columns[0] = stored_bytes(storage.action, action, rows)
        if steps.states[0] != NULL and steps.next_states[0] != NULL and steps.columns[0] != NULL:
            return None
    cdef list leaves = _accept(storage, obs, rows, action, extras, rows)
    try:
        storage.obs.accept(next_obs, rows, leaves)
    except ValueError as error:
        if str(error).startswith("obs"):  # the schema knows its fields by that name
            raise ValueError(f"next_{error}") from error.__cause__
        raise
    _point_at(steps, storage, leaves, steps.count)
    return leaves


cdef cnp.ndarray _accept_rewards(object value, const Shape* rows):
    cdef cnp.ndarray rewards = REWARD.accept(value, rows)
    cdef const float* values = <const float*>data(rewards)
    cdef Py_ssize_t index
    for index in range(cnp.PyArray_SIZE(rewards)):
        if not isfinite(values[index]):
            raise ValueError(f"reward must be finite, got {values[index]}"
                             + (f" at index {index}" if rows.ndim else ""))
    return rewards


cdef inline int _accept_flag(Column column, object value) except -1:
    if is_false(value):
        return False
    return is_true(value) or data(column.accept(value, &ONE_STEP))[0] != 0


cdef cnp.ndarray _accept_lanes(object envs, uint32_t lane_count):
    if to_numbers("envs", envs).dtype == bool:
        raise ValueError("envs must be integers, and not a mask: pass np.flatnonzero(mask)")
    lanes = to_indexes("envs", envs)
    if lanes.ndim != 1:
        raise ValueError(f"envs must be a list of indexes, got shape {lanes.shape}")
    listed = lanes.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < lane_count:
        raise ValueError(f"envs must be from 0 to {lane_count - 1}, got {lanes}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"envs must name each environment at most once, got {lanes}")
    return lanes


@cython.auto_pickle(False)
cdef class BufferAdding(BufferBase):
    cdef Storage _writable(self):
        cdef Storage storage = self._open()
        if storage.engine.ring.lane_count == 0:
            raise ValueError("this buffer belongs to a ReplayMemory, and only the memory's "
                             "add_episode can change which rows it holds")
        return storage

    def add(self, obs, action, reward, next_obs, terminated, truncated=False, env=0, extras=None):
        """Add one step of the environment numbered `env`.

        It continues that environment's episode only if the last step did not end and `obs`
        equals that step's `next_obs`. After a reset with no flag, call `end_episode`, since the
        new episode may start from that very state. Values are copied.

        Raises
        ------
        ValueError
            If a value has the wrong shape or keys, or does not fit its dtype, or the reward is
            not finite. The buffer is unchanged.
        """
        cdef Storage storage = self._writable()
        cdef double number
        if not (read_number(reward, &number) and fabs(number) <= FLT_MAX):
            number = (<float*>data(_accept_rewards(reward, &ONE_STEP)))[0]
        cdef float stored_reward = <float>number
        cdef uint8_t is_terminated = _accept_flag(TERMINATED_FLAG, terminated)
        cdef uint8_t is_truncated = _accept_flag(TRUNCATED_FLAG, truncated)
        cdef uint32_t lane_count = storage.engine.ring.lane_count
        cdef int64_t lane
        if env is ZERO:
            lane = 0
        elif type(env) is int and read_number(env, &number) and 0 <= number < lane_count:
            lane = <int64_t>number
        else:
            lane = to_count("env", env, 0, lane_count - 1)

        cdef Addition addition
        addition.steps.count, addition.steps.rewards, addition.lanes = 1, &stored_reward, &lane
        addition.terminated, addition.truncated = &is_terminated, &is_truncated
        _copies = _accept_steps(storage, &addition.steps, &ONE_STEP, obs, action, next_obs, extras)
        _write(storage, _add_to_lanes, &addition)

    def add_vector(self, obs, action, reward, next_obs, terminated, truncated, envs=None,
                   extras=None):
        """Add one step of each environment, or of those numbered in `envs`, as `add` would.

        Every argument has a leading axis with an entry for each of those environments.
        """
        cdef Storage storage = self._writable()
        cdef Shape rows
        cdef Addition addition
        cdef cnp.ndarray lanes
        if envs is None:
            addition.lanes, addition.steps.count = NULL, storage.engine.ring.lane_count
        else:
            lanes = _accept_lanes(envs, storage.engine.ring.lane_count)
            addition.lanes, addition.steps.count = <const int64_t*>data(lanes), len(lanes)
        set_length(&rows, addition.steps.count)
        cdef cnp.ndarray rewards, terminations, truncations
        try:
            rewards = _copy(_accept_rewards(reward, &rows))
            terminations = _copy(TERMINATED_FLAG.accept(terminated, &rows))
            truncations = _copy(TRUNCATED_FLAG.accept(truncated, &rows))
        except ValueError as error:
            which = f"num_envs={addition.steps.count}" if envs is None else f"envs={lanes}"
            raise ValueError(f"{error} (one entry an environment, with {which})") from None
        _copies = _accept_steps(storage, &addition.steps, &rows, obs, action, next_obs, extras)
        addition.steps.rewards = <const float*>data(rewards)
        addition.terminated = <const uint8_t*>data(terminations)
        addition.truncated = <const uint8_t*>data(truncations)
        _write(storage, _add_to_lanes, &addition)

    def add_episode(self, obs, action, reward, terminated=True, extras=None):
        """Add a whole episode, which joins no other. `obs` has one row more than the rest.

        With `terminated=False` its last step is marked as truncated.
        """
        cdef Storage storage = self._writable()
        reward = to_numbers("reward", reward)
        if reward.ndim != 1 or len(reward) == 0:
            raise ValueError(f"reward has shape {reward.shape}, expected (steps,) with at least "
                             "one step")
        cdef Shape rows, obs_rows
        cdef Addition addition
        addition.steps.count = len(reward)
        set_length(&rows, addition.steps.count)
        set_length(&obs_rows, addition.steps.count + 1)
        cdef cnp.ndarray rewards = _copy(_accept_rewards(reward, &rows))
        cdef uint8_t is_terminated = _accept_flag(TERMINATED_FLAG, terminated)
        cdef list leaves
        try:
            leaves = _accept(storage, obs, &obs_rows, action, extras, &rows)
        except ValueError as error:
            raise ValueError(f"{error} (with {len(rewards)} rewards, obs needs "
                             f"{len(rewards) + 1} rows)") from error.__cause__
        addition.steps.rewards, addition.terminated = <const float*>data(rewards), &is_terminated
        _point_at(&addition.steps, storage, leaves, addition.steps.count + 1)
        _write(storage, _add_episode, &addition)

    def end_episode(self, env=None):
        """End the open episode of the environment numbered `env`, or of every one.

        Call it when an environment is reset in mid-episode. The last step keeps its flags, so it
        still bootstraps. If no episode is open, nothing happens.
        """
        cdef Storage storage = self._open()
        cdef Lanes lanes = Lanes(0, storage.engine.ring.lane_count)
        if env is not None:  # a ReplayMemory has no lane, and answers as one environment
            lanes.first = to_count("env", env, 0, max(<int64_t>lanes.count - 1, 0))
            lanes.count = lanes.count != 0
        if lanes.count:
            storage.engine.write(_end_episodes, &lanes, False)

    def clear(self):
        """Drop every row, and forget the largest priority. Ids are still never reused."""
        cdef Storage storage = self._writable()
        storage.engine.write(_clear, NULL, storage.engine.ring.tree.height != 0)

    def _check_rewards(self, rewards, Py_ssize_t count):
        cdef Shape rows
        set_length(&rows, count)
        return _accept_rewards(rewards, &rows)

    def _set_rewards(self, int64_t first_id, rewards):
        """Overwrite the rewards of consecutive ids, skipping those that are gone."""
        cdef Storage storage = self._open()
        cdef cnp.ndarray checked = self._check_rewards(rewards, len(rewards))
        cdef Relabelling change = Relabelling(first_id, len(checked), <const float*>data(checked))
        storage.engine.write(_relabel, &change, True)
