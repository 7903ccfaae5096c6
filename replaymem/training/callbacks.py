"""Callbacks in the form that HumbleRL's loop calls."""

from __future__ import annotations

from typing import Any

import numpy as np


class Callback:
    """Every hook, doing nothing."""

    def on_loop_start(self) -> None:
        """Called before the first episode."""

    def on_loop_end(self, is_aborted: bool) -> None:
        """Called after the last episode, or when the loop is aborted."""

    def on_episode_start(self, episode: int, train_mode: bool) -> None:
        """Called before an episode's first step."""

    def on_episode_end(self, episode: int, train_mode: bool) -> None:
        """Called after an episode's last step."""

    def on_action_planned(self, step: int, logits: Any, info: Any) -> None:
        """Called with the scores of the actions, before one is taken."""

    def on_step_taken(self, step: int, transition: Any, info: Any) -> None:
        """Called with the transition of each step."""

    @property
    def metrics(self) -> dict[str, Any]:
        """What the loop should show, by name."""
        return {}


class ReturnTracker(Callback):
    """Sums the present episode's rewards in `ret`."""

    ret: Any = 0

    def on_episode_start(self, episode: int, train_mode: bool) -> None:
        """Set `ret` to 0."""
        self.ret = 0

    def on_step_taken(self, step: int, transition: Any, info: Any) -> None:
        """Add the step's reward to `ret`."""
        reward = transition.reward
        if isinstance(reward, np.ndarray | np.generic) and reward.dtype.kind in "biu":
            reward = reward.astype(np.int64)  # a narrow sum would wrap around
        self.ret = self.ret + reward  # not in place: `ret` may have been handed out

    @property
    def metrics(self) -> dict[str, Any]:
        """`ret`, under the key "return"."""
        return {"return": self.ret}
