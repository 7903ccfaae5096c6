"""asv benchmarks of the statistics and the returns."""

from __future__ import annotations

from replaymem import RunningStats, discounted_returns

from ..workloads.stats import humanoid_batch


class Statistics:
    def setup(self) -> None:
        self.stats, self.batch = RunningStats(376), humanoid_batch()

    def time_update(self) -> None:
        self.stats.update(self.batch)

    def time_discounted_returns(self) -> None:
        discounted_returns(self.batch, 0.99)
