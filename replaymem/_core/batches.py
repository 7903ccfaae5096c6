"""What sampling returns."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .optional import needs


class Batch(NamedTuple):
    """Transitions from a `ReplayMemory`. `terminal_mask` is 0 where an episode ended."""

    state_1: NDArray[Any]
    action: NDArray[np.float32]
    reward: NDArray[np.float32]
    terminal_mask: NDArray[np.float32]
    state_2: NDArray[Any]


_Self = TypeVar("_Self", bound="_Arrays")


@dataclasses.dataclass(slots=True, eq=False)
class _Arrays:
    def torch(self: _Self, device: Any = "cpu") -> _Self:
        """The same batch as PyTorch tensors on `device`. On the CPU they share its memory."""
        with needs("batch.torch()", "torch"):
            import torch

        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: convert(part) for key, part in value.items()}
            if isinstance(value, tuple):
                return tuple(map(convert, value))
            return torch.as_tensor(value, device=device)

        return type(self)(*[convert(getattr(self, f.name)) for f in dataclasses.fields(self)])


@dataclasses.dataclass(slots=True, eq=False)
class Transitions(_Arrays):
    """A batch of B transitions from a `ReplayBuffer`, in arrays of its own.

    Attributes
    ----------
    obs, action, extras
        Those of each window's first step, nested as their fields are.
    reward : float32, shape (B,)
        The discounted sum over the window.
    next_obs, terminated, truncated
        Those of the window's last step.
    discount : float32, shape (B,)
        Gamma to the number of steps taken, or 0 if the window terminated.
    weight : float32, shape (B,)
        The importance weight, over the batch's largest. All ones without priorities.
    ids : int64, shape (B,)
        The first steps' ids, for `get` and `update_priorities`.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    discount: Any
    weight: Any
    ids: Any
    extras: dict[str, Any]


@dataclasses.dataclass(slots=True, eq=False)
class Sequences(_Arrays):
    """A batch of B runs of L consecutive steps from a `ReplayBuffer`, in arrays of its own.

    Attributes
    ----------
    obs : shape (B, L + 1, ...)
        Step t leads from ``obs[:, t]`` to ``obs[:, t + 1]``.
    action, reward, terminated, truncated, extras : shape (B, L, ...)
    mask : bool, shape (B, L)
        False where a step is padding, which is all zeros.
    weight, ids : shape (B,)
        Those of the first steps.
    """

    obs: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    mask: Any
    weight: Any
    ids: Any
    extras: dict[str, Any]


# So that pickles name the public path.
Batch.__module__ = Transitions.__module__ = Sequences.__module__ = "replaymem"
