"""A replay buffer for CleanRL's scripts. It needs PyTorch and Gymnasium, and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._util.optional import needs
from ._stock_ring import StockRing

with needs("This buffer", "torch", "gymnasium"):
    import gymnasium  # noqa: F401
    import torch

__all__ = ["ReplayBuffer", "ReplayBufferSamples"]

_ATARI_STACK = 4


class ReplayBufferSamples(NamedTuple):
    """A batch of tensors. `dones` and `rewards` have the shape ``(batch_size, 1)``."""

    observations: Any
    actions: Any
    next_observations: Any
    dones: Any
    rewards: Any


class ReplayBuffer(StockRing):
    """Import this in place of ``cleanrl_utils.buffers.ReplayBuffer``.

    It draws the same batches as that does with `optimize_memory_usage` off. The option changes
    nothing here, since each state is stored once anyway, and the final ones are kept.

    It needs PyTorch and Gymnasium, and not Stable-Baselines3.

    Parameters
    ----------
    frame_stack : int, optional
        How many frames an observation stacks. The default is 4 for uint8 images of shape
        ``(4, height, width)``, and otherwise 1. A wrong number only costs memory.
    stack_axis : 0 or -1, optional
        By default it is worked out from the shape.
    store : dtype, optional
        Keep float observations as this narrower float, such as ``"float16"``.
    compress : bool
        Compress each frame, without loss.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        frame_stack: Any = None,
        stack_axis: Any = None,
        store: DTypeLike | None = None,
        compress: bool = False,
    ) -> None:
        wanted = torch.device("cuda" if device == "auto" else device)
        is_missing = wanted.type == "cuda" and not torch.cuda.is_available()
        self.device = torch.device("cpu") if is_missing else wanted
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        depth = _likely_depth(observation_space) if frame_stack is None else frame_stack
        spaces = observation_space, action_space
        self._lay_out(buffer_size, spaces, n_envs, store, depth, stack_axis, compress=compress)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Add one step of every environment. `infos` may be Gymnasium's dict, or a list."""
        is_gymnasiums = isinstance(infos, Mapping)  # which names no time limits
        timed_out = np.zeros(self.n_envs, bool) if is_gymnasiums else self._timed_out(infos)
        self._add((obs, next_obs, self._executed(action, infos), reward, done), timed_out)

    def to_torch(self, array: Any, copy: bool = True) -> Any:
        """As a tensor on the buffer's device."""
        return (torch.tensor if copy else torch.as_tensor)(array, device=self.device)

    def extend(self, *columns: Any) -> None:
        """Call `add` with each row of its arguments."""
        for step in zip(*columns, strict=True):
            self.add(*step)

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        """Draw a batch uniformly, from NumPy's global random stream."""
        with self._buffer.paused():
            batch = self._buffer.get(self._draw_ids(batch_size))
        return ReplayBufferSamples(**self._tensors(self._stock_arrays(batch)))


def _likely_depth(space: Any) -> int:
    shape: Any = getattr(space, "shape", None) or ()
    is_stack = len(shape) == 3 and shape[0] == _ATARI_STACK and space.dtype == np.uint8
    return _ATARI_STACK if is_stack else 1
