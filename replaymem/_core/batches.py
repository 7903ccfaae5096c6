"""What sampling returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    """Transitions from a `ReplayMemory`. `terminal_mask` is 0 where an episode ended."""

    state_1: NDArray[Any]
    action: NDArray[np.float32]
    reward: NDArray[np.float32]
    terminal_mask: NDArray[np.float32]
    state_2: NDArray[Any]


Batch.__module__ = "replaymem"  # so that pickles name the public path
