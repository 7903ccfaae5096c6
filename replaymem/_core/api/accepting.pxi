# Checks the values that come in, and finds their bytes in the form that is stored.

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, fabsf, isfinite
from libc.stdint cimport INT32_MAX, uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport NewSteps, Priority
from ..store.tree cimport MAX_MASS, mass_of
from ..values.columns cimport Column, stored_bytes
from ..values.scalars cimport is_false, is_true, read_number
from ..values.shapes cimport Shape, data

import numpy as np

from ..._util.coerce import brief, to_count, to_indexes, to_numbers, to_real, to_stored

cdef Column REWARD = Column("reward", (), np.float32)
cdef Column TERMINATED_FLAG = Column("terminated", (), bool)
cdef Column TRUNCATED_FLAG = Column("truncated", (), bool)
cdef Column GOES_ON_FLAG = Column("goes_on", (), bool)
cdef object FLOAT64 = np.dtype(np.float64)
cdef Shape ONE_STEP
ONE_STEP.ndim = 0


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


cdef inline cnp.ndarray _copy(cnp.ndarray array):
    return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)


cdef inline const char* _bytes(object array, object column, size_t rows) except NULL:
    # Converting a later argument can run any code, and that can resize an earlier one.
    if <size_t>cnp.PyArray_NBYTES(<cnp.ndarray>array) != rows * (<Column>column).size:
        raise ValueError(f"{column.name} was resized while it was being written")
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


cdef list _accept(Engine engine, obs, const Shape* obs_rows, action, extras, const Shape* rows):
    cdef list leaves = []
    engine.obs.accept(obs, obs_rows, leaves)
    engine.action.accept(action, rows, leaves)
    engine.extras.accept(extras, rows, leaves)
    return leaves


cdef inline bint _point_at_plain(Engine engine, NewSteps* steps, Py_ssize_t rows, obs, action,
                                 next_obs) noexcept:
    """False unless the three are all that a step has, and are in their stored form."""
    steps.states[0] = stored_bytes(engine.obs, obs, rows)
    steps.next_states[0] = stored_bytes(engine.obs, next_obs, rows)
    steps.columns[0] = stored_bytes(engine.action, action, rows)
    return (steps.states[0] != NULL and steps.next_states[0] != NULL and steps.columns[0] != NULL
            and engine.ring.column_count == 1)


cdef list _accept_steps(Engine engine, NewSteps* steps, const Shape* rows, obs, action, next_obs,
                        extras):
    """Point `steps` at the values. Returns their arrays, which must outlive the write."""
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
    cdef int wrong = 0
    for index in range(cnp.PyArray_SIZE(rewards)):  # with no exit, the loop is vectorised
        wrong |= not fabsf(values[index]) <= FLT_MAX
    for index in range(cnp.PyArray_SIZE(rewards) if wrong else 0):
        if not isfinite(values[index]):
            place = ", ".join(map(str, np.unravel_index(index, (<object>rewards).shape)))
            raise ValueError(f"reward must be finite, got {values[index]}"
                             + (f" at index {place}" if rows.ndim else ""))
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
        raise ValueError(f"envs must be from 0 to {env_count - 1}, got {brief(listed)}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"envs must name each environment at most once, got {brief(listed)}")
    return chosen


cdef double _alpha_of(Engine engine) except -1:
    if engine.alpha is None:
        raise ValueError("this buffer has no priorities; build it with alpha=")
    return engine.alpha


cdef inline bint _weigh_priority(Priority* out, double value, double alpha) noexcept:
    """False if it can be no priority."""
    out.value, out.mass = value, mass_of(value, alpha)
    return 0 <= value < INFINITY and out.mass <= MAX_MASS


cdef object _bad_priority(str name, double value, str place):
    if 0 <= value < INFINITY:
        return ValueError(f"{name} to the power alpha must be at most 1e+290, got {value}{place}")
    return ValueError(f"{name} must be finite and not negative, got {value}{place}")


cdef object _accept_priorities(Engine engine, NewSteps* steps, object priority, const Shape* rows):
    """Point `steps` at them. One number serves every row. The result must outlive the write."""
    cdef double number, alpha = _alpha_of(engine)
    cdef cnp.ndarray pairs = np.empty((steps.count, 2))
    cdef Priority* out = <Priority*>data(pairs)
    cdef Py_ssize_t index
    if read_number(priority, &number):
        for index in range(steps.count):
            out[index].value = number
    else:
        priority = to_numbers("priority", priority)
        shape = (steps.count,) if rows.ndim and priority.ndim else ()
        pairs[:, 0] = to_stored("priority", priority, shape, FLOAT64)
    for index in range(steps.count):
        if not _weigh_priority(out + index, out[index].value, alpha):
            raise _bad_priority("priority", out[index].value,
                                f" at index {index}" if rows.ndim else "")
    steps.priorities = out
    return pairs
