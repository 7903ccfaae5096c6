"""Finds steps that jump as a reset does, where no end is marked."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.nested import leaves

_WINDOW = 4096  # steps that are judged together
_FEWEST_STEPS = 30
_MOST_VALUES = 512
_USUAL = 90  # the percentile of a value's moves that says how far it usually goes
_TIMES = 3
_SHARE = 0.3
_FEWEST_JUMPING = 2
_FEWEST_STARTS = 5  # to show where a reset leads
_MOST_NAMED = 5


class Jumps:
    """A reset moves many values at once, far beyond both their usual step and the steps beside it.

    A switch moves few values, a fast motion lasts for more than one step, and an impact does not
    lead to where episodes start.
    """

    def __init__(self) -> None:
        self.found: list[tuple[int, int]] = []
        """Each one's episode and step."""
        self._blocks: list[tuple[Any, Any, Any]] = []
        self._waiting, self._episode, self._step = 0, 0, 0
        self._lowest: Any = np.inf
        self._highest: Any = -np.inf

    def add(self, obs: Any, next_obs: Any, ended: NDArray[np.bool_]) -> None:
        """Consecutive steps of one environment."""
        before, after = (_real_values(each, len(ended)) for each in (obs, next_obs))
        self._blocks.append((before, after, ended))
        self._waiting += len(ended)
        if self._waiting >= _WINDOW:
            self._judge()

    def warning(self) -> str | None:
        self._judge()
        if not self.found:
            return None
        places = ", ".join(f"step {s:,} of episode {e:,}" for e, s in self.found[:_MOST_NAMED])
        more = " and more" * (len(self.found) > _MOST_NAMED)
        return (
            f"steps that jump as a reset does, where no end is marked: {len(self.found):,} "
            f"({places}{more}). If they are resets, each joins two episodes; mark them as ends, or "
            "pass --time-limit if they come at one length"
        )

    def _judge(self) -> None:
        if not self._waiting:
            return
        before, after, ended = map(np.concatenate, zip(*self._blocks, strict=True))
        self._blocks, self._waiting = [], 0
        starts = np.append(-self._step, np.flatnonzero(ended) + 1)
        firsts = before[starts[(starts >= 0) & (starts < len(ended))]]
        self._lowest = np.fmin(self._lowest, firsts.min(axis=0, initial=np.inf))
        self._highest = np.fmax(self._highest, firsts.max(axis=0, initial=-np.inf))
        with np.errstate(all="ignore"):
            rows = self._jumping(before, after, ended, self._episode + len(firsts))
        for row in rows.tolist():
            episode = int(np.searchsorted(starts, row, "right")) - 1
            self.found.append((self._episode + episode, row - int(starts[episode])))
        self._episode, self._step = self._episode + len(starts) - 1, len(ended) - int(starts[-1])

    def _jumping(self, before: Any, after: Any, ended: Any, starts: int) -> Any:
        if len(ended) < _FEWEST_STEPS or not before.size:
            return np.empty(0, np.intp)
        # An angle that wraps, or a quaternion, may only change its sign.
        moves = np.nan_to_num(np.minimum(abs(after - before), abs(after + before)), posinf=0)
        usual = np.percentile(moves, _USUAL, axis=0)
        beside = np.maximum(np.maximum(moves[:-2], moves[2:]), usual)
        jumping = ((moves[1:-1] > _TIMES * beside) & (usual > 0)).sum(axis=1)
        is_inside = ~ended[1:-1] & ~ended[:-2]  # a first step may settle, or start a robot up
        enough = max(_SHARE * np.count_nonzero(usual), _FEWEST_JUMPING)
        rows = np.flatnonzero(is_inside & (jumping >= enough)) + 1
        if starts < _FEWEST_STARTS:
            return rows
        room = self._highest - self._lowest + _TIMES * usual
        is_far = (after[rows] < self._lowest - room) | (after[rows] > self._highest + room)
        return rows[~(is_far & (usual > 0)).any(axis=1)]


def _real_values(nested: Any, rows: int) -> NDArray[Any]:
    """Those of vectors. Images, point clouds and integers may jump in any step."""
    vectors = [a.reshape(rows, -1) for a in leaves(nested) if a.dtype.kind == "f" and a.ndim < 3]
    return np.hstack([np.empty((rows, 0)), *(each[:, :_MOST_VALUES] for each in vectors)])
