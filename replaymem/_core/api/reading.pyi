from typing import Any

from ...batches import BatchSize, WithGoals
from ..store.engine import Engine

def sample_goals(
    engine: Engine,
    batch_size: BatchSize,
    strategy: str,
    share: float,
    achieved: Any,
    gamma: float,
    beta: float,
) -> WithGoals: ...
