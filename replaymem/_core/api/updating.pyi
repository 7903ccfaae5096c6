from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store.engine import Engine

def update_priorities(engine: Engine, ids: Any, priorities: Any, rehearses: bool) -> int: ...
def update(engine: Engine, ids: Any, reward: Any, extras: Any, rehearses: bool) -> int: ...
def set_rewards(engine: Engine, first_id: int, rewards: NDArray[np.float32]) -> None: ...
