from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import disjoint_base

from ...batches import Batch
from ..store.engine import Engine

@disjoint_base
class MemoryCore:
    stats: Counter[str]
    """A `Counter` of calls (`>add_episode`, `>batch`), steps and evicted episode ends."""
    _buffer: Any
    @property
    def _engine(self) -> Engine: ...
    def _allocate(
        self,
        capacity: int,
        state_shape: tuple[int, ...],
        action_dim: int,
        dtype: np.dtype[Any],
        eager: int,
        seed: np.random.SeedSequence,
    ) -> None: ...
    def _adopt(self, other: MemoryCore) -> None: ...
    def add_episode(
        self,
        initial_state: ArrayLike,
        action_reward_state_sequence: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]],
    ) -> None:
        """Append an episode, overwriting the oldest transitions once the memory is full.

        Parameters
        ----------
        initial_state : array_like
            The state that the episode starts in.
        action_reward_state_sequence : iterable of (action, reward, state)
            Each action with the reward and the state that followed it. The last is terminal.

        Raises
        ------
        ValueError
            If the episode is empty or a value does not fit. The memory is unchanged.
        """

    def size(self) -> int:
        """The number of transitions held."""

    def random_indexes(self, n: int | Sequence[int] | None = 1) -> Any:
        """Ring positions, drawn as `np.random.randint(0, size, n)`; `[]` if there are none."""

    def batch(
        self, batch_size: int | Sequence[int] | None = None, idxs: ArrayLike | None = None
    ) -> Batch:
        """Copy transitions out of the memory.

        Parameters
        ----------
        batch_size : int, tuple of int or None
            How many to draw, uniformly and with replacement, from NumPy's global stream.
            None gives one transition with no batch axis.
        idxs : array_like of int, optional
            Ring positions to take instead of drawing.

        Returns
        -------
        Batch
            Fresh arrays. An empty memory gives arrays of zero rows.
        """
