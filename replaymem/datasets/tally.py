"""Sums up a dataset's episodes, for a load that keeps no rows."""

from __future__ import annotations

from typing import Any

import numpy as np


class Tally:
    def __init__(self) -> None:
        self.episodes: list[tuple[float, int, bool, bool]] = []
        """Each one's return and length, and whether it was terminated and truncated."""
        self._open: dict[int, tuple[float, int]] = {}

    def add(self, env: int, reward: Any, steps: int, *flags: Any, ends: Any) -> None:
        """Consecutive steps of one episode, with their summed reward and the last one's flags."""
        total, length = self._open.pop(env, (0.0, 0))
        sums = total + float(reward), length + steps
        if ends:
            self.episodes.append((*sums, bool(flags[0]), bool(flags[1])))
        else:
            self._open[env] = sums

    def add_rows(self, envs: Any, rewards: Any, *flags: Any, ends: Any) -> None:
        stops = (np.flatnonzero(ends[:-1] | (envs[:-1] != envs[1:])) + 1).tolist()
        for start, stop in zip([0, *stops], [*stops, len(ends)], strict=True):
            reward, last = rewards[start:stop].astype(np.float32).sum(dtype=float), stop - 1
            self.add(envs[last], reward, stop - start, *(f[last] for f in flags), ends=ends[last])
