"""Replay buffers for Stable-Baselines3, and a DQN that draws by priority."""

from .buffer import ReplayBuffer
from .hindsight import HerReplayBuffer
from .prioritized import PrioritizedDQN

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "ReplayBuffer"]
