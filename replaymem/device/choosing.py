"""Draws the rows that a batch starts from."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.errors import NothingToDrawError
from .rings import BITS, HEAD, STEP_SHIFT, TAIL, Rings, Rows
from .stream import Stream

_ROUNDS, _FEWEST_TRIED = 4, 64
_LISTED_AT_ONCE = 1 << 20


def draw(rings: Rings, stream: Stream, count: int, newest: int | None = None) -> Rows:
    """It reads nothing back. `newest` is for each environment, and only without priorities."""
    head, tail = rings.counts[HEAD], rings.counts[TAIL]
    if rings.tree is not None:
        leaves = rings.tree.draw(stream, count)
        env = (leaves // rings.length).clamp(max=rings.envs - 1)
        number = tail[env] + (leaves - tail[env]) % rings.length
        return Rows(env, number, (rings.tree.levels[0][leaves] > 0) & (number < head[env]))
    ends = (head - tail).clamp(max=newest or rings.length).cumsum(0)
    ranks = stream.integers(count) % ends[-1].clamp(min=1)
    env = torch.searchsorted(ends, ranks, right=True).clamp(max=rings.envs - 1)
    return Rows(env, head[env] - (ends[env] - ranks), ranks < ends[-1])


def draw_among(
    rings: Rings, stream: Stream, count: int, after: int, across: bool, newest: int | None
) -> Rows:
    """Rows that `after` live steps follow. It waits for the device, to learn if it has enough."""

    def qualify(rows: Rows) -> Any:
        head = rings.counts[HEAD][rows.env]
        later = Rows(rows.env, rows.number + after, rows.live & (rows.number + after < head))
        step = rings.records[rings.record_index(later), BITS] >> STEP_SHIFT
        is_new = rows.number >= head - (newest or rings.length)
        return rings.ids_of(rows)[later.live & is_new & (across | (step >= after))]

    found = rings.arange(0)
    for _ in range(_ROUNDS):
        tried = draw(rings, stream, 2 * count + _FEWEST_TRIED, newest)
        if len(found := torch.cat([found, qualify(tried)])) >= max(count, 1):
            return rings.find(found[:count])

    # They are rare, so list them all.
    parts = torch.from_numpy(live_ids(rings)).split(_LISTED_AT_ONCE)
    listed = torch.cat([qualify(rings.find(ids.to(found.device))) for ids in parts])
    ends = masses(rings, rings.find(listed)).cpu().double().cumsum(0)
    if not len(ends) or not ends[-1]:
        priority = "" if rings.tree is None else " that start at a priority above 0"
        raise NothingToDrawError(
            f"no {'environment' if across else 'episode'} in the buffer has {after + 1} "
            f"consecutive steps{priority}; ask for fewer, or draw windows with pad=True"
        )
    targets = (stream.integers(count) >> 11).cpu().double() / 2**52 * ends[-1]
    return rings.find(listed[torch.searchsorted(ends, targets, right=True).to(listed.device)])


def live_ids(rings: Rings) -> NDArray[np.int64]:
    """Oldest first, by how many steps its environment has taken since. The device may be full."""
    head, tail = rings.counts[[HEAD, TAIL]].cpu().numpy()
    numbers = head - np.arange((head - tail).max(), 0, -1)[:, None]
    ids: NDArray[np.int64] = (numbers * rings.envs + np.arange(rings.envs))[numbers >= tail]
    return ids


def masses(rings: Rings, rows: Rows) -> Any:
    if rings.tree is None:
        return rows.live.float()
    return rings.tree.levels[0][rings.record_index(rows)]


def weigh(rings: Rings, rows: Rows, beta: Any) -> Any:
    """Each batch on the last axis is weighed by itself."""
    found = masses(rings, rows)
    if rings.tree is None or not found.numel():
        return found
    least = torch.where(rows.live, found, torch.inf).amin(-1, keepdim=True)
    # By logarithms, since the ratio of two masses may be too small for a float32.
    return torch.where(rows.live, ((least.log() - found.log()) * beta).exp(), 0)
