"""Stands in for the buffer that a dataset would fill, and keeps only its episodes' sums."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..buffer import ReplayBuffer
from .episodes import Episodes


class Tally(ReplayBuffer):
    """It has room for a step of each environment, so values are checked as a load would."""

    def __init__(self, capacity: int, *fields: Any, **options: Any) -> None:
        super().__init__(options.get("num_envs", 1), *fields, **options)
        self._open_sums: dict[int, tuple[float, int]] = {}
        self._ended: list[tuple[float, int, bool, bool]] = []

    def add(self, *step: Any, **options: Any) -> None:
        super().add(*step, **options)
        self._note(0, step[2], 1, step[4], step[5])

    def add_vector(self, *steps: Any, **options: Any) -> None:
        super().add_vector(*steps, **options)
        for env, reward, *flags in zip(options["envs"], steps[2], *steps[4:6], strict=True):
            self._note(int(env), reward, 1, *flags)

    def extend(self, *steps: Any, **options: Any) -> Any:
        ids = super().extend(*steps, **options)
        rewards, terminated, truncated = np.asarray(steps[2], np.float32), *steps[4:6]
        terminated = np.logical_and(terminated, ~options["goes_on"])
        ends = np.flatnonzero(np.logical_or(terminated, truncated)[:-1]) + 1
        for start, stop in zip([0, *ends], [*ends, len(ids)], strict=True):
            total = rewards[start:stop].sum(dtype=float)
            self._note(0, total, stop - start, terminated[stop - 1], truncated[stop - 1])
        return ids

    def end_episode(self, env: Any = None) -> None:
        self._ended += [(*sums, False, False) for sums in self._open_sums.values()]
        self._open_sums.clear()

    def _note(self, env: int, reward: Any, steps: int, *flags: Any) -> None:
        total, length = self._open_sums.pop(env, (0.0, 0))
        sums = total + float(reward), length + int(steps)
        if any(flags):
            self._ended.append((*sums, bool(flags[0]), bool(flags[1])))
        else:
            self._open_sums[env] = sums

    def episodes(self) -> Episodes:
        self.end_episode()
        returns, lengths, terminated, truncated = np.array(self._ended).reshape(-1, 4).T
        has_start = np.ones(len(returns), bool)
        return Episodes(returns, lengths.astype(int), terminated != 0, truncated != 0, has_start)
