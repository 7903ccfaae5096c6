"""Callbacks in the form that HumbleRL's loop calls."""

from __future__ import annotations

from typing import Any

import numpy as np


class Callback:
    """Every hook, doing nothing."""

    def on_loop_start(self) -> None:
        pass

    def on_loop_end(self, is_aborted: bool) -> None:
        pass

    def on_episode_start(self, episode: int, train_mode: bool) -> None:
        pass

    def on_episode_end(self, episode: int, train_mode: bool) -> None:
        pass

    def on_action_planned(self, step: int, logits: Any, info: Any) -> None:
        pass

    def on_step_taken(self, step: int, transition: Any, info: Any) -> None:
        pass

    @property
    def metrics(self) -> dict[str, Any]:
        return {}


class ReturnTracker(Callback):
    """Sums the present episode's rewards in `ret`."""

    ret: Any = 0

    def on_episode_start(self, episode: int, train_mode: bool) -> None:
        self.ret = 0

    def on_step_taken(self, step: int, transition: Any, info: Any) -> None:
        reward = transition.reward
        if isinstance(reward, np.ndarray | np.generic) and reward.dtype.kind in "biu":
            reward = reward.astype(np.int64)  # a narrow sum would wrap around
        self.ret = self.ret + reward  # not in place: `ret` may have been handed out

    @property
    def metrics(self) -> dict[str, Any]:
        return {"return": self.ret}
