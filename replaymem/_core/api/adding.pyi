from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store.engine import Engine

def extend(
    engine: Engine,
    obs: Any,
    action: Any,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any,
    env: Any,
    extras: Any,
    priority: Any,
    goes_on: Any,
) -> NDArray[np.int64]: ...
def add_episode(
    engine: Engine, obs: Any, action: Any, reward: Any, terminated: Any, extras: Any, priority: Any
) -> None: ...
def end_episode(engine: Engine, env: Any) -> None: ...
def clear(engine: Engine) -> None: ...
