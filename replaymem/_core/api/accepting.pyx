"""Checks the values that come in, and finds their bytes in the form that is stored."""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabsf, isfinite
from libc.stdint cimport int64_t, uint32_t

from ..store.engine cimport Engine
from ..store.jpegs cimport DIGEST_BYTES, Jpeg
from ..store.ring cimport NewSteps, Priority
from ..store.slots cimport Slots
from ..values.columns cimport Column
from ..values.scalars cimport is_false, is_true, read_number
from ..values.shapes cimport Shape, data

import numpy as np

from ..._util.coerce import brief, to_indexes, to_numbers, to_stored

cnp.import_array()

REWARD = Column("reward", (), np.float32)
TERMINATED_FLAG, TRUNCATED_FLAG = Column("terminated", (), bool), Column("truncated", (), bool)
ONE_STEP.ndim = 0


cdef int point_at(NewSteps* steps, Engine engine, list leaves, size_t state_rows) except -1:
    """`leaves` holds the arrays of the states, the columns and any next states, in order."""
    cdef tuple states = engine.obs_columns, columns = engine.row_columns
    cdef Py_ssize_t index, first_next = len(states) + len(columns)
    for index in range(len(states)):
        steps.states[index] = bytes_of(leaves[index], states[index], state_rows)
    for index in range(len(columns)):
        steps.columns[index] = bytes_of(leaves[len(states) + index], columns[index], steps.count)
    for index in range(len(leaves) - first_next):
        steps.next_states[index] = bytes_of(leaves[first_next + index], states[index], steps.count)
    return 0


cdef list accept_fields(Engine engine, obs, const Shape* obs_rows, action, extras,
                        const Shape* rows):
    cdef list leaves = []
    engine.obs.accept(obs, obs_rows, leaves)
    engine.action.accept(action, rows, leaves)
    engine.extras.accept(extras, rows, leaves)
    return leaves


cdef list accept_steps(Engine engine, NewSteps* steps, const Shape* rows, obs, action, next_obs,
                       extras):
    """Point `steps` at the values. Returns their arrays, which must outlive the write."""
    cdef list leaves = accept_fields(engine, obs, rows, action, extras, rows)
    try:
        engine.obs.accept(next_obs, rows, leaves)
    except ValueError as error:
        if str(error).startswith("obs"):  # the schema knows its fields by that name
            raise ValueError(f"next_{error}") from error.__cause__
        raise
    point_at(steps, engine, leaves, steps.count)
    return leaves


cdef int point_at_jpegs(NewSteps* steps, Engine engine, list leaves, envs) except -1:
    """Encode the JPEG fields of what `point_at` took. `leaves` gains what must outlive the write.

    The last next states are those of `envs`.
    """
    cdef Py_ssize_t field, index, first_next = engine.ring.obs_count + engine.ring.column_count
    cdef bint is_episode = len(leaves) == first_next
    cdef const Slots* slots
    cdef cnp.ndarray table
    cdef bytes frame
    for field in range(engine.ring.obs_count):
        column, slots = engine.obs_columns[field], engine.ring.frames + field
        if not slots.is_jpeg:
            continue
        arrays = [leaves[field]] if is_episode else [leaves[field], leaves[first_next + field]]
        frames = tuple(column.codec.encode(arrays, envs))
        if len(frames) != (steps.count + (1 if is_episode else steps.count)) * slots.depth:
            raise ValueError(f"{column.name} was resized while it was being written")
        table = np.empty(len(frames) * sizeof(Jpeg), np.uint8)
        for index in range(len(frames)):
            frame = frames[index]
            if not DIGEST_BYTES < <size_t>len(frame) <= slots.most_bytes:
                raise ValueError(f"a JPEG frame of {column.name} is damaged")
            (<Jpeg*>data(table))[index] = Jpeg(frame, len(frame))
        steps.states[field] = data(table)
        steps.next_states[field] = data(table) + steps.count * slots.depth * sizeof(Jpeg)
        leaves.append((frames, table))
    return 0


cdef cnp.ndarray accept_rewards(object value, const Shape* rows):
    cdef cnp.ndarray rewards = REWARD.accept(value, rows)
    cdef const float* values = <const float*>data(rewards)
    cdef Py_ssize_t index
    cdef int wrong = 0
    for index in range(cnp.PyArray_SIZE(rewards)):  # with no exit, the loop is vectorised
        wrong |= not fabsf(values[index]) <= FLT_MAX
    for index in range(cnp.PyArray_SIZE(rewards) if wrong else 0):
        if not isfinite(values[index]):
            place = ", ".join(map(str, np.unravel_index(index, (<object>rewards).shape)))
            raise ValueError(f"reward must be finite, got {values[index]}"
                             + (f" at index {place}" if rows.ndim else ""))
    return rewards


cdef int accept_flag(Column column, object value) except -1:
    if is_false(value):
        return False
    return is_true(value) or data(column.accept(value, &ONE_STEP))[0] != 0


cdef cnp.ndarray accept_terminations(terminated, const Shape* rows):
    """An episode's flags, from one for each step or one for the last. None if just that is set."""
    if not (is_true(terminated) or is_false(terminated)):
        terminated = to_numbers("terminated", terminated)
        if terminated.ndim:
            return copied(TERMINATED_FLAG.accept(terminated, rows))
    return None if accept_flag(TERMINATED_FLAG, terminated) else np.zeros(rows.dims[0], bool)


cdef bint _are_distinct(const int64_t* envs, size_t count, uint32_t env_count) except -1:
    """And in range."""
    cdef bytearray marks = bytearray(env_count // 8 + 1)
    cdef unsigned char* seen = marks
    cdef size_t index, env
    for index in range(count):
        env = envs[index]
        if env >= env_count or seen[env // 8] >> env % 8 & 1:
            return False
        seen[env // 8] |= 1 << env % 8
    return True


cdef cnp.ndarray accept_envs(object envs, uint32_t env_count):
    if to_numbers("envs", envs).dtype == bool:
        raise ValueError("envs must be integers, and not a mask: pass np.flatnonzero(mask)")
    chosen = to_indexes("envs", envs)
    if chosen.ndim != 1:
        raise ValueError(f"envs must be a list of indexes, got shape {chosen.shape}")
    if _are_distinct(<const int64_t*>data(chosen), len(chosen), env_count):
        return chosen
    listed = chosen.tolist()
    if not 0 <= min(listed) <= max(listed) < env_count:
        raise ValueError(f"envs must be from 0 to {env_count - 1}, got {brief(listed)}")
    raise ValueError(f"envs must name each environment at most once, got {brief(listed)}")


cdef double alpha_of(Engine engine) except -1:
    if engine.alpha is None:
        raise ValueError("this buffer has no priorities; build it with alpha=")
    return engine.alpha


cdef object bad_priority(str name, double value, str place):
    if 0 <= value < INFINITY:
        return ValueError(f"{name} to the power alpha must be at most 1e+290, got {value}{place}")
    return ValueError(f"{name} must be finite and not negative, got {value}{place}")


cdef object accept_priorities(Engine engine, NewSteps* steps, object priority, const Shape* rows):
    """Point `steps` at them. One number serves every row. The result must outlive the write."""
    cdef double number, alpha = alpha_of(engine)
    cdef cnp.ndarray pairs = np.empty((steps.count, 2))
    cdef Priority* out = <Priority*>data(pairs)
    cdef Py_ssize_t index
    if read_number(priority, &number):
        for index in range(steps.count):
            out[index].value = number
    else:
        priority = to_numbers("priority", priority)
        shape = (steps.count,) if rows.ndim and priority.ndim else ()
        pairs[:, 0] = to_stored("priority", priority, shape, np.dtype(np.float64))
    for index in range(steps.count):
        if not weigh_priority(out + index, out[index].value, alpha):
            raise bad_priority("priority", out[index].value,
                               f" at index {index}" if rows.ndim else "")
    steps.priorities = out
    return pairs
