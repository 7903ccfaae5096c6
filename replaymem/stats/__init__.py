"""Running means and variances, in one process or shared through Redis."""

from .channel import SharedRunningStats, SharedRunningStatsSubscribe
from .coach import NumpySharedRunningStats
from .running import RunningStats

__all__ = [
    "NumpySharedRunningStats",
    "RunningStats",
    "SharedRunningStats",
    "SharedRunningStatsSubscribe",
]
