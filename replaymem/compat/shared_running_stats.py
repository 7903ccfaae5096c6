"""Replaces the `shared_running_stats` module of Intel Coach."""

from ..stats import NumpySharedRunningStats, SharedRunningStats, SharedRunningStatsSubscribe

__all__ = ["NumpySharedRunningStats", "SharedRunningStats", "SharedRunningStatsSubscribe"]
