from numpy.typing import ArrayLike

from .adding import BufferAdding
from .batches import Sequences, Transitions

class BufferCore(BufferAdding):
    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        out: Transitions | None = None,
    ) -> Transitions: ...
    def get(self, ids: ArrayLike, n_step: int = 1, gamma: float = 0.99) -> Transitions: ...
    def sample_sequences(
        self, batch_size: int, length: int, pad: bool = False, beta: float = 0.4
    ) -> Sequences: ...
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None: ...
