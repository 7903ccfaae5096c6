"""Fast, small and exact replay memory for reinforcement learning."""

from ._core.batches import Batch
from .memory import ReplayMemory
from .threads import set_threads

__all__ = ["Batch", "ReplayMemory", "set_threads"]
__version__ = "0.1.0"
