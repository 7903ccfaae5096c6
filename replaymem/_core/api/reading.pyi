from typing import Any

from ...batches import WithGoals
from ..store.engine import Engine

def sample_goals(
    engine: Engine,
    batch_size: int,
    strategy: str,
    share: float,
    achieved: Any,
    gamma: float,
    beta: float,
) -> WithGoals: ...
