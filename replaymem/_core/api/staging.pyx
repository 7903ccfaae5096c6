"""Turns the arguments of `ReplayMemory.add_episode` into arrays in their stored form.

The whole episode is staged before the ring is touched, so a bad step changes nothing.
"""

cimport numpy as cnp
from libc.float cimport FLT_MAX
from libc.math cimport fabs

from ..values.columns cimport NO_KERNEL, OVERFLOWED, Column, new_array
from ..values.scalars cimport read_number
from ..values.shapes cimport Shape, data, is_plain, item_count, set_length

import reprlib
from copy import deepcopy

from ..._util.coerce import to_broadcast
from ..._util.errors import ContractError

cnp.import_array()

cdef enum:
    INITIAL = -1


cdef inline bint _fills(cnp.ndarray array, Column column) noexcept:
    """Whether assignment would place the array's values one for one."""
    cdef int axis, extra = cnp.PyArray_NDIM(array) - column.dims.ndim
    if item_count(array) != column.items:
        return False
    for axis in range(max(-extra, 0), column.dims.ndim):
        if cnp.PyArray_DIM(array, axis + extra) != column.dims.dims[axis]:
            return False
    return column.items != 0


cdef object _as_plain(object value, Column column):
    """`value` as a plain array that a kernel may convert, or None."""
    cdef cnp.ndarray array
    try:
        array = cnp.PyArray_FROM_OF(
            value, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_ENSUREARRAY)
    except Exception:  # the slow path meets it again, and names the step
        return None
    if not (is_plain(array) and _fills(array, column)):
        return None
    if column.store.kind == b"f" and (cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array)):
        return cnp.PyArray_Cast(array, cnp.NPY_FLOAT64)
    return array


cdef str _label(Column column, Py_ssize_t step):
    return "initial_state" if step == INITIAL else f"step {step}: {column.name}"


cdef int _put(Column column, cnp.ndarray staged, Py_ssize_t row, object value,
              Py_ssize_t step) except -1:
    cdef char* out = data(staged) + row * column.size
    cdef int outcome = NO_KERNEL
    cdef double number
    if is_plain(value) and _fills(<cnp.ndarray>value, column):
        outcome = column.convert(out, <cnp.ndarray>value)
    elif (column.items == 1 and column.store.type_num == cnp.NPY_FLOAT32
          and read_number(value, &number) and fabs(number) <= FLT_MAX):
        (<float*>out)[0] = <float>number
        return 0
    if outcome == NO_KERNEL:
        array = _as_plain(value, column)
        if array is not None:
            outcome = column.convert(out, <cnp.ndarray>array)
    if outcome == NO_KERNEL:
        outcome = column.convert(
            out, to_broadcast(_label(column, step), value, column.shape, column.store))
    if outcome == OVERFLOWED:
        advice = "; pass a wider dtype= to ReplayMemory, such as dtype='float32'"
        raise ValueError(f"{_label(column, step)} holds a value too large for {column.store}"
                         + advice * (column.name == "state"))
    return 0


cdef tuple stage_episode(Column state, Column action, Column reward, initial_state, sequence):
    """Returns the states, which are one more than the steps, the actions and the rewards."""
    cdef tuple steps
    if type(sequence) is list or type(sequence) is tuple:
        steps = tuple(sequence)
    elif hasattr(sequence, "__iter__") or hasattr(sequence, "__getitem__"):
        # Anything lazy may refill one array for every step.
        initial_state = deepcopy(initial_state)
        steps = tuple(map(deepcopy, sequence))
    else:
        raise TypeError("an episode must be a sequence of (action, reward, state), "
                        f"got {reprlib.repr(sequence)}")
    if not steps:
        raise ContractError("an episode needs at least one step")

    cdef Shape rows
    cdef Py_ssize_t index
    set_length(&rows, len(steps))
    actions = new_array(&rows, &action.dims, action.store)
    rewards = new_array(&rows, &reward.dims, reward.store)
    set_length(&rows, len(steps) + 1)
    states = new_array(&rows, &state.dims, state.store)

    _put(state, states, 0, initial_state, INITIAL)
    for index in range(len(steps)):
        try:
            step_action, step_reward, step_state = steps[index]
        except (TypeError, ValueError):
            raise ValueError(f"step {index} must be (action, reward, state), "
                             f"got {reprlib.repr(steps[index])}") from None
        _put(action, actions, index, step_action, index)
        _put(reward, rewards, index, step_reward, index)
        _put(state, states, index + 1, step_state, index)
    return states, actions, rewards
