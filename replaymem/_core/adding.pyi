from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .storage import BufferBase

class BufferAdding(BufferBase):
    def add(
        self,
        obs: Any,
        action: Any,
        reward: SupportsFloat,
        next_obs: Any,
        terminated: bool | np.bool_,
        truncated: bool | np.bool_ = False,
        env: SupportsIndex = 0,
        extras: Mapping[str, Any] | None = None,
    ) -> None: ...
    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
        envs: ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None: ...
    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        terminated: bool | np.bool_ = True,
        extras: Mapping[str, Any] | None = None,
    ) -> None: ...
    def end_episode(self, env: SupportsIndex | None = None) -> None: ...
    def clear(self) -> None: ...
    def _check_rewards(self, rewards: ArrayLike, count: int) -> NDArray[np.float32]: ...
    def _set_rewards(self, first_id: int, rewards: NDArray[np.float32]) -> None: ...
