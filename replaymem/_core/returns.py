"""Discounted returns, by one backward pass. Pickles name this module."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._util.coerce import to_finite, to_stored
from .arrays import discount_backward


def discounted_returns(
    rewards: ArrayLike, gamma: float, done: ArrayLike | None = None, last_value: ArrayLike = 0.0
) -> NDArray[np.float64]:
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
    returns, factor = to_finite("rewards", rewards), to_finite("gamma", gamma)
    if returns.ndim == 0 or factor.ndim:
        raise ValueError("rewards needs an axis of time, and gamma must be one number")
    shape, final = returns.shape, to_finite("last_value", last_value)
    if final.shape not in ((), shape[1:]):
        raise ValueError(f"last_value has shape {final.shape}, expected () or {shape[1:]}")
    ends = np.zeros(shape, bool) if done is None else to_stored("done", done, shape, np.dtype(bool))
    discount_backward(returns, ends, np.full(shape[1:], final), float(factor))
    if not np.isfinite(returns).all():
        raise ValueError(f"with gamma {factor}, the returns are too large for float64")
    return returns
