"""A replay buffer that TorchRL's collectors, trainers and losses accept."""

from .buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
