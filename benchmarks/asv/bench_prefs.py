"""asv benchmarks of the preference layer."""

from __future__ import annotations

from pathlib import Path

from replaymem.prefs import aggregate, sample_dqn_replay_clips

from ..workloads.aggregation import MILLION, simulate
from ..workloads.prefs import SEGMENT_STEPS, full_pref_buffer, million_labels, write_full_size_log


class Database:
    def setup(self) -> None:
        self.buffer = full_pref_buffer()
        self.segment = self.buffer.train_db.segments[self.buffer.train_db.prefs[0][0]]

    def time_get_dbs(self) -> None:
        self.buffer.get_dbs()

    def time_store_and_fetch(self) -> None:
        self.buffer.val_db.segments["spare"] = self.segment
        self.buffer.val_db.segments.pop("spare")

    def time_sample_32(self) -> None:
        self.buffer.train_db.sample(32)


def time_a_million_labels() -> None:
    million_labels()


class FullSizeLog:
    def setup_cache(self) -> Path:
        write_full_size_log(Path("replay_logs"))
        return Path("replay_logs").resolve()

    def peakmem_1000_clips(self, folder: Path) -> None:
        sample_dqn_replay_clips(folder, 1000, SEGMENT_STEPS, seed=0)


class Aggregation:
    def setup(self):
        self.votes = simulate(MILLION, 0)[2]

    def time_a_million_votes(self):
        aggregate(*self.votes)
