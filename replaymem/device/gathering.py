"""Copies rows into batches. A row that is not live comes out as zeros, with the id -1."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._util.nested import leaves, map_arrays, tuple_like
from .._util.picking import Picks
from ..batches import Steps, Transitions
from . import walking
from .columns import Column
from .rings import BITS, FRAMES, REWARD, STEP_SHIFT, TERMINATED, TRUNCATED, Rings, Rows


class Gatherer:
    def __init__(self, rings: Rings, fields: dict[str, Any], summed: tuple[str, ...]) -> None:
        self._rings, self._summed = rings, summed
        columns = iter(rings.frames + rings.columns)
        self.columns = map_arrays(lambda _: next(columns), fields)
        # Sums are as exact as the host's, except on Apple's GPUs, which have no float64.
        self._exact = torch.float32 if rings.counts.device.type == "mps" else torch.float64

    def transitions(self, rows: Rows, weight: Any, n_step: int, gamma: Any) -> Transitions:
        rings, length = self._rings, min(n_step, self._rings.length)
        offsets = rings.arange(length + 1)
        ones = torch.ones_like(offsets, dtype=self._exact)
        powers = torch.where(offsets > 0, ones * gamma, ones).cumprod(0)
        index = rings.column_index(rows)[..., None]
        extras = map_arrays(lambda column: column.gather(index), self.columns["extras"])
        last, first = rows, rings.records[rings.record_index(rows)]
        if length == 1:
            final, steps, reward = first, rows.live.long(), _rewards(first).contiguous()
        else:
            records, reached = walking.following(rings, rows, length)
            steps = walking.count_steps(records, reached)
            within = offsets[:-1] < steps[..., None]
            reward = _total(_rewards(records), within, powers[:-1])
            last = Rows(rows.env, rows.number + steps - 1, rows.live)
            final = rings.records[rings.record_index(last)]
            span = Rows(rows.env[..., None], rows.number[..., None] + offsets[:-1], within)
            for name in self._summed:
                extras[name] = self._sums(self.columns["extras"][name], span, powers[:-1])
        terminated = final[..., BITS] & TERMINATED != 0
        return Transitions(
            obs=self._states(rows, first, False, True),
            action=map_arrays(lambda column: column.gather(index), self.columns["action"]),
            reward=reward,
            next_obs=self._states(last, final, True, True),
            terminated=terminated,
            truncated=final[..., BITS] & TRUNCATED != 0,
            discount=torch.where(terminated | ~rows.live, 0, powers[steps]).float(),
            weight=weight,
            ids=rings.ids_of(rows),
            extras=extras,
            steps=steps.int(),
        )

    def _sums(self, columns: Any, span: Rows, powers: Any) -> Any:
        index = self._rings.column_index(span)[..., None]
        return map_arrays(lambda column: _total(column.gather(index), span.live, powers), columns)

    def steps(self, rows: Rows, picks: Mapping[str, Picks], mask: Any, weight: Any) -> Steps:
        rings = self._rings
        records, index = (
            rings.records[rings.record_index(rows)],
            rings.column_index(rows)[..., None],
        )

        def values(name: str) -> Any:
            return _picked(self.columns[name], picks[name], lambda column: column.gather(index))

        return Steps(
            obs=self._states(rows, records, False, picks["obs"]),
            action=values("action"),
            reward=_rewards(records).contiguous() if picks["reward"] else None,
            next_obs=self._states(rows, records, True, picks["next_obs"]),
            terminated=records[..., BITS] & TERMINATED != 0 if picks["terminated"] else None,
            truncated=records[..., BITS] & TRUNCATED != 0 if picks["truncated"] else None,
            extras=values("extras"),
            ids=rings.ids_of(rows),
            first=rows.live & (records[..., BITS] >> STEP_SHIFT == 0),
            mask=mask & rows.live,
            weight=weight,
        )

    def _states(self, rows: Rows, records: Any, is_next: bool, picks: Picks) -> Any:
        rings, indexes = self._rings, {}
        for number, reel in enumerate(rings.reels if picks else []):
            place = records[..., FRAMES + number].long()
            first = place >> 1
            if is_next:
                first = first + (
                    1 if reel.depth == 1 else reel.depth - place % 2 * (reel.depth - 1)
                )
            index = rings.frame_index(reel, rows.env, first)
            indexes[number] = torch.where(rows.live[..., None], index, reel.slots * rings.envs)
        return _picked(self.columns["obs"], picks, lambda of: of.gather(indexes[of.reel]))


def _rewards(records: Any) -> Any:
    return records[..., REWARD].view(torch.float32)


def _total(values: Any, within: Any, powers: Any) -> Any:
    """The discounted sums along the last axis of `within`."""
    spread = (..., *[None] * (values.ndim - within.ndim))
    terms = torch.where(within[spread], values * powers[spread], 0)
    return terms.sum(within.ndim - 1).to(values.dtype)


def _picked(columns: Any, picks: Picks, gather: Any) -> Any:
    """What is left out is missing from its dict, and None anywhere else."""
    if picks is True:
        return map_arrays(gather, columns)
    if not any(picks):
        return None
    if isinstance(columns, Column):
        return gather(columns)
    parts, start = {}, 0
    for key, part in columns.items() if isinstance(columns, dict) else enumerate(columns):
        stop = start + len(leaves(part))
        parts[key], start = _picked(part, picks[start:stop], gather), stop
    if isinstance(columns, dict):
        return {key: part for key, part in parts.items() if part is not None}
    return tuple_like(columns, parts.values())
