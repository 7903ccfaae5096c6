# The methods of `ReplayBuffer` that add rows. Each checks everything before it writes.

cimport cython
cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs, isfinite
from libc.stdint cimport int64_t, uint8_t, uint32_t

from ..store.append cimport append_episode, append_step, clear_ring
from ..store.engine cimport Engine
from ..store.ring cimport (
    NO_MEMORY,
    REFUSED,
    TERMINATED,
    TRUNCATED,
    NewSteps,
    Operation,
    Ring,
    position_of,
    row_at,
)
from ..store.room cimport make_room_for_episode, make_room_for_steps
from ..store.tree cimport has_leaves
from ..values.columns cimport DETACH_BYTES, Column, stored_bytes
from ..values.scalars cimport is_false, is_true, read_number
from ..values.shapes cimport Shape, data, set_length

from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ..._util.coerce import to_count, to_indexes, to_numbers

cdef Column REWARD = Column("reward", (), np.float32)
cdef Column TERMINATED_FLAG = Column("terminated", (), bool)
cdef Column TRUNCATED_FLAG = Column("truncated", (), bool)
cdef object ZERO = 0
cdef Shape ONE_STEP
ONE_STEP.ndim = 0

cdef struct Addition:
    const uint8_t* terminated
    const uint8_t* truncated
    const int64_t* envs  # NULL: step i is of environment i
    NewSteps steps

cdef struct EnvRange:
    size_t start, stop

cdef struct Relabelling:
    int64_t first, count
    const float* rewards


cdef inline uint32_t _flags(const Addition* addition, Py_ssize_t index) noexcept nogil:
    return ((TERMINATED if addition.terminated[index] else 0)
            | (TRUNCATED if addition.truncated[index] else 0))


cdef int64_t _add_steps(Ring* ring, void* request) noexcept nogil:
    cdef const Addition* addition = <Addition*>request
    cdef Py_ssize_t index
    if not make_room_for_steps(ring, addition.steps.count):
        return NO_MEMORY
    for index in range(addition.steps.count):
        append_step(ring, &addition.steps, index,
                    index if addition.envs == NULL else addition.envs[index],
                    _flags(addition, index))
    return 0


cdef int64_t _add_episode(Ring* ring, void* request) noexcept nogil:
    cdef Addition* addition = <Addition*>request
    if not make_room_for_episode(ring, &addition.steps):
        return NO_MEMORY
    return REFUSED if append_episode(ring, &addition.steps, _flags(addition, 0)) < 0 else 0


cdef int64_t _end_episodes(Ring* ring, void* request) noexcept nogil:
    cdef size_t env
    for env in range((<EnvRange*>request).start, (<EnvRange*>request).stop):
        ring.index.tracks[env + 1].open = 0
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


cdef int _point_at(NewSteps* steps, Engine engine, list leaves, size_t state_rows) except -1:
    """`leaves` holds the arrays of the states, the columns and any next states, in order."""
    cdef tuple states = engine.obs_columns, columns = engine.row_columns
    cdef Py_ssize_t index, first_next = len(states) + len(columns)
    for index in range(len(states)):
        steps.states[index] = _bytes(leaves[index], states[index], state_rows)
    for index in range(len(columns)):
        steps.columns[index] = _bytes(leaves[len(states) + index], columns[index], steps.count)
    for index in range(len(leaves) - first_next):
        steps.next_states[index] = _bytes(leaves[first_next + index], states[index], steps.count)
    return 0


cdef inline int _write(Engine engine, Operation operation, Addition* addition) except -1:
    cdef bint slow = (addition.steps.count * engine.step_bytes >= DETACH_BYTES
                      or engine.ring.backing.on_disk)
    if engine.write(operation, addition, slow) == REFUSED:
        raise RuntimeError("obs changed while it was being added, so only some steps were")
    return 0


cdef list _accept(Engine engine, obs, const Shape* obs_rows, action, extras, const Shape* rows):
    cdef list leaves = []
    engine.obs.accept(obs, obs_rows, leaves)
    engine.action.accept(action, rows, leaves)
    engine.extras.accept(extras, rows, leaves)
    return leaves


cdef inline list _accept_steps(Engine engine, NewSteps* steps, const Shape* rows, obs, action,
                               next_obs, extras):
    """Point `steps` at the values. Returns any copies, which must outlive the write."""
    if extras is None and engine.ring.column_count == 1:
        steps.states[0] = stored_bytes(engine.obs, obs, rows)
        steps.next_states[0] = stored_bytes(engine.obs, next_obs, rows)
        steps.columns[0] = stored_bytes(engine.action, action, rows)
        if steps.states[0] != NULL and steps.next_states[0] != NULL and steps.columns[0] != NULL:
            return None
    cdef list leaves = _accept(engine, obs, rows, action, extras, rows)
    try:
        engine.obs.accept(next_obs, rows, leaves)
    except ValueError as error:
        if str(error).startswith("obs"):  # the schema knows its fields by that name
            raise ValueError(f"next_{error}") from error.__cause__
        raise
    _point_at(steps, engine, leaves, steps.count)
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


cdef cnp.ndarray _accept_envs(object envs, uint32_t env_count):
    if to_numbers("envs", envs).dtype == bool:
        raise ValueError("envs must be integers, and not a mask: pass np.flatnonzero(mask)")
    chosen = to_indexes("envs", envs)
    if chosen.ndim != 1:
        raise ValueError(f"envs must be a list of indexes, got shape {chosen.shape}")
    listed = chosen.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < env_count:
        raise ValueError(f"envs must be from 0 to {env_count - 1}, got {chosen}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"envs must name each environment at most once, got {chosen}")
    return chosen


@cython.auto_pickle(False)
cdef class BufferAdding(BufferBase):
    cdef Engine _writable(self):
        cdef Engine engine = self._open()
        if engine.ring.env_count == 0:
            raise ValueError("this buffer belongs to a ReplayMemory, and only the memory's "
                             "add_episode can change which rows it holds")
        return engine

    def add(self, obs: Any, action: Any, reward: SupportsFloat, next_obs: Any,
            terminated: bool | np.bool_, truncated: bool | np.bool_ = False,
            env: SupportsIndex = 0, extras: Mapping[str, Any] | None = None) -> None:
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
        cdef Engine engine = self._writable()
        cdef double number
        if not (read_number(reward, &number) and fabs(number) <= FLT_MAX):
            number = (<float*>data(_accept_rewards(reward, &ONE_STEP)))[0]
        cdef float stored_reward = <float>number
        cdef uint8_t is_terminated = _accept_flag(TERMINATED_FLAG, terminated)
        cdef uint8_t is_truncated = _accept_flag(TRUNCATED_FLAG, truncated)
        cdef uint32_t env_count = engine.ring.env_count
        cdef int64_t chosen
        if env is ZERO:
            chosen = 0
        elif type(env) is int and read_number(env, &number) and 0 <= number < env_count:
            chosen = <int64_t>number
        else:
            chosen = to_count("env", env, 0, env_count - 1)

        cdef Addition addition
        addition.steps.count, addition.steps.rewards, addition.envs = 1, &stored_reward, &chosen
        addition.terminated, addition.truncated = &is_terminated, &is_truncated
        _copies = _accept_steps(engine, &addition.steps, &ONE_STEP, obs, action, next_obs, extras)
        _write(engine, _add_steps, &addition)

    def add_vector(self, obs: Any, action: Any, reward: ArrayLike, next_obs: Any,
                   terminated: ArrayLike, truncated: ArrayLike, envs: ArrayLike | None = None,
                   extras: Mapping[str, Any] | None = None) -> None:
        """Add one step of each environment, or of those numbered in `envs`, as `add` would.

        Every argument has a leading axis with an entry for each of those environments.
        """
        cdef Engine engine = self._writable()
        cdef Shape rows
        cdef Addition addition
        cdef cnp.ndarray chosen
        if envs is None:
            addition.envs, addition.steps.count = NULL, engine.ring.env_count
        else:
            chosen = _accept_envs(envs, engine.ring.env_count)
            addition.envs, addition.steps.count = <const int64_t*>data(chosen), len(chosen)
        set_length(&rows, addition.steps.count)
        cdef cnp.ndarray rewards, terminations, truncations
        try:
            rewards = _copy(_accept_rewards(reward, &rows))
            terminations = _copy(TERMINATED_FLAG.accept(terminated, &rows))
            truncations = _copy(TRUNCATED_FLAG.accept(truncated, &rows))
        except ValueError as error:
            which = f"num_envs={addition.steps.count}" if envs is None else f"envs={chosen}"
            raise ValueError(f"{error} (one entry an environment, with {which})") from None
        _copies = _accept_steps(engine, &addition.steps, &rows, obs, action, next_obs, extras)
        addition.steps.rewards = <const float*>data(rewards)
        addition.terminated = <const uint8_t*>data(terminations)
        addition.truncated = <const uint8_t*>data(truncations)
        _write(engine, _add_steps, &addition)

    def add_episode(self, obs: Any, action: Any, reward: ArrayLike,
                    terminated: bool | np.bool_ = True,
                    extras: Mapping[str, Any] | None = None) -> None:
        """Add a whole episode, which joins no other. `obs` has one row more than the rest.

        With `terminated=False` its last step is marked as truncated.
        """
        self._writable()
        cdef bint is_terminated = _accept_flag(TERMINATED_FLAG, terminated)
        self._add_flagged_episode(obs, action, reward, is_terminated, not is_terminated, extras)

    cpdef _add_flagged_episode(self, obs, action, reward, bint terminated, bint truncated, extras):
        """As `add_episode`, but the last step may have both flags or neither."""
        cdef Engine engine = self._writable()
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
        cdef uint8_t is_terminated = terminated, is_truncated = truncated
        cdef list leaves
        try:
            leaves = _accept(engine, obs, &obs_rows, action, extras, &rows)
        except ValueError as error:
            raise ValueError(f"{error} (with {len(rewards)} rewards, obs needs "
                             f"{len(rewards) + 1} rows)") from error.__cause__
        addition.steps.rewards = <const float*>data(rewards)
        addition.terminated, addition.truncated = &is_terminated, &is_truncated
        _point_at(&addition.steps, engine, leaves, addition.steps.count + 1)
        _write(engine, _add_episode, &addition)

    def end_episode(self, env: SupportsIndex | None = None) -> None:
        """End the open episode of the environment numbered `env`, or of every one.

        Call it when an environment is reset in mid-episode. The last step keeps its flags, so it
        still bootstraps. If no episode is open, nothing happens.
        """
        cdef Engine engine = self._open()
        cdef EnvRange envs = EnvRange(0, engine.ring.env_count)
        if env is not None:  # a ReplayMemory has no environment, and answers as one
            envs.start = to_count("env", env, 0, max(<int64_t>envs.stop - 1, 0))
            envs.stop = min(envs.start + 1, envs.stop)
        if envs.stop:
            engine.write(_end_episodes, &envs, False)

    def clear(self) -> None:
        """Drop every row, and forget the largest priority. Ids are still never reused."""
        cdef Engine engine = self._writable()
        engine.write(_clear, NULL, has_leaves(&engine.ring.tree))

    def _check_rewards(self, rewards, Py_ssize_t count):
        cdef Shape rows
        set_length(&rows, count)
        return _accept_rewards(rewards, &rows)

    def _set_rewards(self, int64_t first_id, rewards):
        """Overwrite the rewards of consecutive ids, skipping those that are gone."""
        cdef Engine engine = self._open()
        cdef cnp.ndarray checked = self._check_rewards(rewards, len(rewards))
        cdef Relabelling change = Relabelling(first_id, len(checked), <const float*>data(checked))
        engine.write(_relabel, &change, True)
