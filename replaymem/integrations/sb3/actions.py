"""Stable-Baselines3's algorithms store continuous actions scaled to ±1."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_TELLING_ROWS = 32
_ROUNDING = 1e-3


def needs_scaling(space: Any) -> bool:
    """Whether a model stores other numbers than its environment gets."""
    return isinstance(space, spaces.Box) and bool(((space.low != -1) | (space.high != 1)).any())


def scaled(actions: NDArray[Any], space: Any) -> NDArray[Any]:
    """An environment's actions, a row each, as a model stores them."""
    if not needs_scaling(space):
        return actions
    if not (space.is_bounded() and (space.low < space.high).all()):
        raise ValueError(f"actions of {space} cannot be scaled to ±1")
    rows = actions.reshape(len(actions), *space.shape)
    return np.reshape(2.0 * ((rows - space.low) / (space.high - space.low)) - 1.0, actions.shape)


def refuse_unscaled(actions: NDArray[Any], space: Any) -> None:
    """Scaled actions keep to ±1, and many of them would not all keep to narrower bounds."""
    rows = actions.reshape(len(actions), *space.shape)
    is_narrow = (space.low > -1).any() or (space.high < 1).any()
    keep_to_it = ((space.low <= rows) & (rows <= space.high)).all()
    if (abs(rows) > 1 + _ROUNDING).any():
        sign = "go beyond ±1"
    elif is_narrow and keep_to_it and len(rows) >= _TELLING_ROWS:
        sign = "all lie within the environment's bounds"
    else:
        return
    raise ValueError(
        f"the model needs actions scaled to ±1, and those that were put in its buffer {sign}: add "
        "them with replay_buffer.preload(source), and actions='scaled' if they already are"
    )
