"""Replaces the `replay_memory` module of cartpole++."""

from .. import Batch, ReplayMemory

__all__ = ["Batch", "ReplayMemory"]
