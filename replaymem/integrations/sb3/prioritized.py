"""A DQN for Stable-Baselines3 that draws by priority, since its own algorithms ignore weights."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

from ..._util.coerce import to_real
from .buffer import ReplayBuffer

_STOCK_BUFFERS = buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer


class PrioritizedDQN(DQN):
    """Stable-Baselines3's `DQN` with proportional prioritized replay (Schaul et al., 2016).

    It takes every argument of `DQN`, `n_steps` included. Its buffer is a `ReplayBuffer`, whose
    options go in ``replay_buffer_kwargs``.

    It saves and loads as `DQN` does. A replay buffer that is loaded keeps its own `alpha`.

    Parameters
    ----------
    alpha : float
        Rows are drawn in proportion to their priority to this power.
    beta, final_beta : float
        The exponent of the importance weights moves from one to the other during `learn`.
    priority_eps : float
        A row's priority is the size of its last error, plus this.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        *arguments: Any,
        alpha: float = 0.6,
        beta: float = 0.4,
        final_beta: float = 1.0,
        priority_eps: float = 1e-6,
        **options: Any,
    ) -> None:
        self.alpha = to_real("alpha", alpha)
        self.priority_eps = to_real("priority_eps", priority_eps)
        self.beta, self.final_beta = to_real("beta", beta, 1), to_real("final_beta", final_beta, 1)
        super().__init__(policy, env, *arguments, **options)

    def _setup_model(self: Any) -> None:
        if self.replay_buffer_class in (None, *_STOCK_BUFFERS):  # as in a plain DQN that is loaded
            self.replay_buffer_class = ReplayBuffer
        if not issubclass(self.replay_buffer_class, ReplayBuffer):
            raise TypeError("replay_buffer_class must be replaymem's ReplayBuffer, or a subclass")
        given = self.replay_buffer_kwargs
        self.replay_buffer_kwargs = {"alpha": self.alpha} | given
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # it is not
                super()._setup_model()
        finally:
            self.replay_buffer_kwargs = given

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take steps on the weighted Huber loss, and give the rows their errors as priorities."""
        replay = self.replay_buffer
        if not isinstance(replay, ReplayBuffer) or replay.buffer.alpha is None:
            raise ValueError("the replay buffer has no priorities: it was not a PrioritizedDQN's")
        progress = min(max(1 - self._current_progress_remaining, 0), 1)
        replay.beta = self.beta + (self.final_beta - self.beta) * progress
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = [self._learn_from(replay, batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", replay.beta)

    def _learn_from(self, replay: ReplayBuffer, batch_size: int) -> float:
        batch = replay.sample(batch_size, self._vec_normalize_env)
        with torch.no_grad():
            ahead = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            targets = batch.rewards + (1 - batch.dones) * discounts * ahead
        values = self.q_net(batch.observations).take_along_dim(batch.actions.long(), dim=1)
        each = torch.nn.functional.smooth_l1_loss(values, targets, reduction="none")
        loss = (batch.weights * each).mean()
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        errors = (values - targets).abs().ravel().numpy(force=True)
        replay.buffer.update_priorities(batch.ids, errors + self.priority_eps)
        return float(loss.item())
