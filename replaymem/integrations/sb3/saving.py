"""Makes a model's `save_replay_buffer` atomic.

Stable-Baselines3 empties the old file before it asks the buffer for anything, and has no hook
there, so the method itself must be wrapped.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..._os.atomic import replace_atomically


def save_atomically(kind: type) -> None:
    """For the models whose buffer is of this class. Any other saves as it did."""
    stock = OffPolicyAlgorithm.save_replay_buffer

    @functools.wraps(stock)
    def save_replay_buffer(self: Any, path: Any) -> None:
        if not (isinstance(self.replay_buffer, kind) and isinstance(path, str | Path)):
            stock(self, path)
            return
        target = Path(path) if Path(path).suffix else Path(f"{Path(path)}.pkl")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(target) as file:
            stock(self, file)

    OffPolicyAlgorithm.save_replay_buffer = save_replay_buffer
