cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint32_t

from ..store.engine cimport Engine
from ..store.ring cimport NewSteps, Priority
from ..store.tree cimport MAX_MASS, mass_of
from ..values.columns cimport Column, Schema, Texts, stored_bytes
from ..values.shapes cimport Shape, data

cdef Column REWARD, TERMINATED_FLAG, TRUNCATED_FLAG
cdef Shape ONE_STEP

cdef int point_at(NewSteps* steps, Engine engine, list leaves, size_t state_rows) except -1
cdef list accept_fields(Engine engine, obs, const Shape* obs_rows, action, extras,
                        const Shape* rows)
cdef list accept_steps(Engine engine, NewSteps* steps, const Shape* rows, obs, action, next_obs,
                       extras)
cdef int point_at_jpegs(NewSteps* steps, Engine engine, list leaves, envs) except -1
cdef cnp.ndarray accept_rewards(object value, const Shape* rows)
cdef int accept_flag(Column column, object value) except -1
cdef cnp.ndarray accept_terminations(terminated, const Shape* rows)
cdef cnp.ndarray accept_envs(object envs, uint32_t env_count)
cdef double alpha_of(Engine engine) except -1
cdef object bad_priority(str name, double value, str place)
cdef object accept_priorities(Engine engine, NewSteps* steps, object priority, const Shape* rows)


cdef inline cnp.ndarray copied(cnp.ndarray array):
    return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)


cdef inline const char* bytes_of(object array, object column, size_t rows) except NULL:
    if (<Column>column).is_text:
        return <const char*>(<Texts>array).new.slots
    if (<Column>column).codec is not None:  # it is yet to be encoded
        return data(<cnp.ndarray>array)
    # Converting a later argument can run any code, and that can resize an earlier one.
    if <size_t>cnp.PyArray_NBYTES(<cnp.ndarray>array) != rows * (<Column>column).size:
        raise ValueError(f"{column.name} was resized while it was being written")
    return data(<cnp.ndarray>array)


cdef inline bint point_at_plain(Engine engine, NewSteps* steps, Py_ssize_t rows, obs, action,
                                next_obs) noexcept:
    """False unless the three are all that a step has, and are in their stored form."""
    cdef Schema schema = engine.obs
    steps.states[0] = stored_bytes(schema, obs, rows)
    steps.next_states[0] = stored_bytes(schema, next_obs, rows)
    steps.columns[0] = stored_bytes(engine.action, action, rows)
    return (steps.states[0] != NULL and steps.next_states[0] != NULL and steps.columns[0] != NULL
            and engine.ring.column_count == 1 and not engine.ring.has_jpeg)


cdef inline bint weigh_priority(Priority* out, double value, double alpha) noexcept:
    """False if it can be no priority."""
    out.value, out.mass = value, mass_of(value, alpha)
    return 0 <= value < INFINITY and out.mass <= MAX_MASS
