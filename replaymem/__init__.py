"""Fast, small and exact replay memory for reinforcement learning."""

from . import datasets, integrations
from ._core.returns import discounted_returns
from .batches import Batch, Chunks, Description, Episodes, Locations, Sequences, Steps, Transitions
from .buffer import ReplayBuffer
from .compose.hindsight import hindsight
from .compose.mixture import Mixture
from .compose.replay import Replay
from .compose.rollout import Rollout
from .fields import Field, History, Jpeg, Text
from .limit import RateLimit
from .memory import ReplayMemory
from .prefs import PrefBuffer, PrefDB, Segment
from .remote import connect, serve
from .stats import RunningStats
from .threads import set_threads

__all__ = [
    "Batch",
    "Chunks",
    "Description",
    "Episodes",
    "Field",
    "History",
    "Jpeg",
    "Locations",
    "Mixture",
    "PrefBuffer",
    "PrefDB",
    "RateLimit",
    "Replay",
    "ReplayBuffer",
    "ReplayMemory",
    "Rollout",
    "RunningStats",
    "Segment",
    "Sequences",
    "Steps",
    "Text",
    "Transitions",
    "connect",
    "datasets",
    "discounted_returns",
    "hindsight",
    "integrations",
    "serve",
    "set_threads",
]
__version__ = "0.2.0"
