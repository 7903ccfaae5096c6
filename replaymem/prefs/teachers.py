"""The six simulated teachers of the B-Pref benchmark (Lee, Smith, Dragan and Abbeel, 2021)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Draws
from .._util.coerce import to_real, to_reals
from .database import Seed

_TEACHERS = ("oracle", "noisy", "mistake", "myopic", "skip", "equal")
_MISTAKE_RATE = 0.1
_MYOPIC_GAMMA = 0.9
_THRESHOLD_SHARE = 0.1


def teach(
    left: ArrayLike,
    right: ArrayLike,
    teacher: str = "oracle",
    *,
    threshold: float | None = None,
    beta: float = 1.0,
    seed: Seed = None,
) -> NDArray[np.float64]:
    """A simulated label for each pair of clips: 1 for left, 0 for right, 0.5 a tie, NaN a skip.

    Parameters
    ----------
    left, right : array_like, shape (pairs, steps)
        The true rewards. They are summed in float64.
    teacher : str
        "oracle" compares returns. "noisy" draws from a Bradley-Terry model.
        "mistake" is the oracle, reversed 10% of the time. "myopic" discounts by 0.9 from the
        last step back. "skip" skips when both returns are below `threshold`, and "equal" calls
        a tie when they differ by less than it.
    threshold : float, optional
        The default is a tenth of the clips' mean return, and for "equal" of its magnitude.
    beta : float
        The noisy teacher's rationality, by which it multiplies the returns. With 0 it guesses.

    Examples
    --------
    >>> [teach([[3, 0]], [[0, 2.8]], name).tolist() for name in ["oracle", "myopic", "equal"]]
    [[1.0], [0.0], [0.5]]
    """
    if teacher not in _TEACHERS:
        raise ValueError(f"teacher must be one of {', '.join(_TEACHERS)}, got {teacher!r}")
    if threshold is not None and (teacher not in ("skip", "equal") or np.isnan(threshold)):
        raise ValueError("a threshold is a number, for the teachers skip and equal alone")
    if to_real("beta", beta) != 1 and teacher != "noisy":
        raise ValueError("beta is for the noisy teacher alone")
    gamma = _MYOPIC_GAMMA if teacher == "myopic" else 1.0
    first, second = _returns("left", left, gamma), _returns("right", right, gamma)
    if len(first) != len(second):
        raise ValueError(f"left has {len(first)} clips, and right has {len(second)}")
    margin = first - second
    labels: NDArray[np.float64] = (np.sign(margin) + 1) / 2
    if teacher in ("noisy", "mistake"):
        chance = Draws(seed).generator.random(len(labels))
        if teacher == "noisy":
            return np.where(chance < (1 + np.tanh(beta * margin / 2)) / 2, 1.0, 0.0)
        return np.where(chance < _MISTAKE_RATE, 1 - labels, labels)
    usual = _THRESHOLD_SHARE * (first + second).sum() / max(2 * len(labels), 1)
    if teacher == "skip":
        if threshold is None and usual < 0:
            raise ValueError("returns are negative on average, so skip needs a threshold")
        labels[np.maximum(first, second) < (usual if threshold is None else threshold)] = np.nan
    elif teacher == "equal":
        labels[abs(margin) < (abs(usual) if threshold is None else threshold)] = 0.5
    return labels


def _returns(name: str, rewards: ArrayLike, gamma: float) -> Any:
    values = to_reals(name, rewards).astype(np.float64)
    if values.ndim != 2 or not np.isfinite(values).all():
        raise ValueError(
            f"{name} must be finite rewards of shape (pairs, steps), got {values.shape}"
        )
    return (values * gamma ** np.arange(values.shape[1])[::-1]).sum(axis=1)
