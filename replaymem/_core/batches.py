"""What sampling returns."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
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

    def pin_memory(self) -> Batch:
        """The same batch as PyTorch tensors in pinned memory."""
        return Batch(*pinned(self))


_Self = TypeVar("_Self", bound="Arrays")


def map_arrays(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    """Apply a function to each array in nested dicts and tuples, and to its like in `others`."""
    if not isinstance(nested, dict | tuple):
        return function(nested, *others)
    parts = {
        key: map_arrays(function, part, *[other[key] for other in others])
        for key, part in (nested.items() if isinstance(nested, dict) else enumerate(nested))
    }
    return parts if isinstance(nested, dict) else tuple(parts.values())


def pinned(nested: Any) -> Any:
    """Each array or tensor as a tensor in pinned memory. One on another device stays there."""
    with needs("batch.pin_memory()", "torch"):
        import torch

    def pin(array: Any) -> Any:
        tensor = torch.as_tensor(array, device=array.device if torch.is_tensor(array) else "cpu")
        return tensor.pin_memory() if tensor.device.type == "cpu" else tensor

    return map_arrays(pin, nested)


@dataclasses.dataclass(slots=True, eq=False)
class Arrays:
    def _parts(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def torch(self: _Self, device: Any = "cpu") -> _Self:
        """The same batch as PyTorch tensors on `device`. On the CPU they share its memory."""
        with needs("batch.torch()", "torch"):
            import torch

        convert = functools.partial(torch.as_tensor, device=device)
        return type(self)(*map_arrays(convert, self._parts()))

    def pin_memory(self: _Self) -> _Self:
        """The same batch as PyTorch tensors in pinned memory, from which a GPU copies faster.

        A ``DataLoader(..., pin_memory=True)`` calls this. It needs an accelerator.
        """
        return type(self)(*pinned(self._parts()))


@dataclasses.dataclass(slots=True, eq=False)
class Transitions(Arrays):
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
class Sequences(Arrays):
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

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One run without its padding, as a segment for a `PrefDB`.

        It is a dict of `obs`, which has one row more, `action`, `reward` and any `extras`.
        """
        index = operator.index(index)
        steps = int(self.mask[index].sum())
        clip = {"obs": map_arrays(lambda array: array[index, : steps + 1], self.obs)}
        for name in ["action", "reward", "extras"] if self.extras else ["action", "reward"]:
            clip[name] = map_arrays(lambda array: array[index, :steps], getattr(self, name))
        return clip

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))


# So that pickles name the public path.
Batch.__module__ = Transitions.__module__ = Sequences.__module__ = "replaymem"
