"""Hindsight experience replay for Stable-Baselines3."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from stable_baselines3 import her

from ..._util.coerce import to_count, to_flag, to_stored
from ..._util.nested import map_arrays
from ...batches import Transitions
from ...compose.hindsight import hindsight
from .buffer import ReplayBuffer

_STRATEGIES = ["future", "final", "episode"]
_KEYS = ["achieved_goal", "desired_goal"]


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Pass this as ``replay_buffer_class=`` in place of Stable-Baselines3's own `HerReplayBuffer`.

    Unlike that, it also draws from episodes that are still open or partly overwritten.

    Parameters
    ----------
    n_sampled_goal : int
        How many rows of a batch get new goals, for each one that keeps its own.
    goal_selection_strategy : "future", "final" or "episode"
    copy_info_dict : bool
        Give the environment's `compute_reward` each step's `extras` as its info.
    **options
        `extras`, `frame_stack`, `stack_axis`, `store` and `compress`, as for `ReplayBuffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        if strategy not in _STRATEGIES:
            raise ValueError(f"goal_selection_strategy must be in {_STRATEGIES}, got {strategy!r}")
        if not set(_KEYS) <= set(getattr(observation_space, "spaces", ())):
            raise ValueError(f"hindsight needs a Dict with {_KEYS}, got {observation_space}")
        if options.get("n_steps") not in (None, 1) or options.get("alpha") is not None:
            raise ValueError("hindsight draws single steps uniformly, with no n_steps or alpha")
        if to_flag("copy_info_dict", copy_info_dict) and not options.get("extras"):
            raise ValueError(
                "infos are kept as numbers, so copy_info_dict needs extras={key: Field(...)} for "
                "the keys that compute_reward reads"
            )
        self.env, self.copy_info_dict = env, copy_info_dict
        self.goal_selection_strategy = her.GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal = to_count("n_sampled_goal", n_sampled_goal)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        flags = optimize_memory_usage, handle_timeout_termination
        spaces = observation_space, action_space
        super().__init__(buffer_size, *spaces, device, n_envs, *flags, **options)
        self._follow_numpys_seed()

    def truncate_last_trajectory(self) -> None:
        """End the open episodes. Their last steps still bootstrap."""
        self._end_episodes()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw a batch whose last rows have new goals, normalized by `env` if one is given."""
        if self.env is None:
            raise ValueError("the buffer has no env to compute rewards with: call set_env")
        self._follow_model()
        imagined = int(self.her_ratio * to_count("batch_size", batch_size, 1))
        parts = [self.buffer.sample(batch_size - imagined)] if imagined < batch_size else []
        if imagined:
            parts.append(self._with_new_goals(imagined))
        batch = Transitions.concatenate(parts)
        rewards = self._normalize_reward(batch.reward[:, None], env)
        return self._as_samples(batch, rewards, None, env)

    def _with_new_goals(self, count: int) -> Transitions:
        strategy = self.goal_selection_strategy.name.lower()
        zeros = np.zeros(count)  # the real rewards may need the infos
        batch = hindsight(
            self.buffer, count, lambda *_: zeros, terminated_fn=None, strategy=strategy, share=1
        )
        extras = batch.extras if self.copy_info_dict else {}
        infos = np.array([map_arrays(operator.itemgetter(row), extras) for row in range(count)])
        goals = [batch.next_obs[key].reshape(count, *self.obs_shape[key]) for key in _KEYS]
        (rewards,) = self.env.env_method("compute_reward", *goals, infos, indices=[0])
        name = "the result of compute_reward"
        batch.reward = to_stored(name, np.ravel(rewards), (count,), np.dtype(np.float32))
        return batch
