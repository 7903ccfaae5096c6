"""Fast, small and exact replay memory for reinforcement learning."""

from . import integrations
from ._core.returns import discounted_returns
from .batches import Batch, Locations, Sequences, Transitions
from .buffer import ReplayBuffer
from .fields import Field
from .memory import ReplayMemory
from .prefs import PrefBuffer, PrefDB, Segment
from .stats import RunningStats
from .threads import set_threads

__all__ = [
    "Batch",
    "Field",
    "Locations",
    "PrefBuffer",
    "PrefDB",
    "ReplayBuffer",
    "ReplayMemory",
    "RunningStats",
    "Segment",
    "Sequences",
    "Transitions",
    "discounted_returns",
    "integrations",
    "set_threads",
]
__version__ = "0.1.0"
