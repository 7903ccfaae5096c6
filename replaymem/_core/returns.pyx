"""Discounted returns, by one backward pass."""

cimport numpy as cnp

from .arrays cimport data

import numpy as np

from .coerce import to_finite, to_stored

cnp.import_array()


def discounted_returns(rewards, gamma, done=None, last_value=0.0):
    """Each step's reward, plus `gamma` times the next step's return.

    Parameters
    ----------
    rewards : array of shape (T, ...)
        Time runs along the first axis.
    gamma : float
        It may be negative: -1 alternates between the players of a zero-sum game.
    done : bool array of the same shape, optional
        True where a step ended its episode, so that nothing later adds to it.
    last_value : float, or array of shape (...)
        The return that follows the last step, unless that is done.

    Returns
    -------
    A float64 array of the shape of `rewards`.

    Examples
    --------
    >>> discounted_returns([1, 2, 4], 0.5).tolist()
    [3.0, 4.0, 4.0]
    """
    checked, factors = to_finite("rewards", rewards), to_finite("gamma", gamma)
    if checked.ndim == 0 or factors.ndim:
        raise ValueError("rewards needs an axis of time, and gamma must be one number")
    shape, final = checked.shape, to_finite("last_value", last_value)
    if final.shape not in ((), shape[1:]):
        raise ValueError(f"last_value has shape {final.shape}, expected () or {shape[1:]}")
    cdef cnp.ndarray ends = (
        np.zeros(shape, bool) if done is None else to_stored("done", done, shape, np.dtype(bool)))
    cdef cnp.ndarray returns = checked, after = np.full(shape[1:], final)
    cdef double* values = <double*>data(returns)
    cdef const double* last = <double*>data(after)
    cdef const char* ended = data(ends)
    cdef double later, factor = factors
    cdef Py_ssize_t index, size = cnp.PyArray_SIZE(returns), width = cnp.PyArray_SIZE(after)
    with nogil:
        for index in range(size - 1, -1, -1):
            later = values[index + width] if index + width < size else last[index + width - size]
            if not ended[index]:
                values[index] += factor * later
    if not np.isfinite(returns).all():
        raise ValueError(f"with gamma {factor}, the returns are too large for float64")
    return returns
