from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import disjoint_base

from .batches import Batch
from .engine import Engine

@disjoint_base
class MemoryCore:
    stats: Counter[str]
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
    ) -> None: ...
    def size(self) -> int: ...
    def random_indexes(self, n: int | Sequence[int] | None = 1) -> Any: ...
    def batch(
        self, batch_size: int | Sequence[int] | None = None, idxs: ArrayLike | None = None
    ) -> Batch: ...
