"""Sums up a dataset's episodes, for a load that keeps no rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..batches import Episodes
from .jumps import Jumps


class Tally:
    def __init__(self) -> None:
        self.jumps = Jumps()
        self._rows = 0
        self._ended: list[tuple[int, int, int, float, bool, bool]] = []
        self._open: dict[int, tuple[int, int, float]] = {}  # by environment: id, length and return

    def add(self, env: int, reward: Any, steps: int, *flags: Any, ends: Any) -> None:
        """Consecutive steps of one episode, with their summed reward and the last one's flags."""
        id, length, total = self._open.pop(env, (self._rows, 0, 0.0))
        length, total, self._rows = length + steps, total + float(reward), self._rows + steps
        if ends:
            self._ended.append((id, env, length, total, bool(flags[0]), bool(flags[1])))
        else:
            self._open[env] = id, length, total

    def add_rows(self, envs: Any, rewards: Any, *flags: Any, ends: Any) -> None:
        stops = (np.flatnonzero(ends[:-1] | (envs[:-1] != envs[1:])) + 1).tolist()
        for start, stop in zip([0, *stops], [*stops, len(ends)], strict=True):
            reward, last = rewards[start:stop].astype(np.float32).sum(dtype=float), stop - 1
            self.add(envs[last], reward, stop - start, *(f[last] for f in flags), ends=ends[last])

    def episodes(self) -> Episodes:
        """Those of a buffer that had kept every row."""
        table = np.array(sorted(self._ended), "i8,i8,i8,f8,?,?")
        ids, envs, lengths, returns, terminated, truncated = (table[f"f{n}"] for n in range(6))
        whole = np.ones(len(ids), bool)
        return Episodes(ids, envs, ids, lengths, returns, terminated, truncated, ~whole, whole)
