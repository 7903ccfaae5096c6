"""Copies rows into batches. A row that is not live comes out as zeros, with the id -1."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._util.nested import leaves, map_arrays, tuple_like
from .._util.picking import Picks, pick
from ..batches import Steps, Transitions
from . import walking
from .columns import Column
from .compiling import settled
from .rings import (
    BITS,
    FRAMES,
    REWARD,
    STEP_SHIFT,
    TERMINATED,
    TRUNCATED,
    Rings,
    Rows,
    first_slot,
    is_shift,
)

_EVERYTHING = pick(None, {})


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
        if length == 1:
            first = final = rings.records[rings.record_index(rows)]
            steps, reward, span = rows.live.long(), _rewards(first).contiguous(), None
        else:
            records, reached = walking.following(rings, rows, length)
            steps = walking.count_steps(records, reached)
            within = offsets[:-1] < steps[..., None]
            reward = _total(_rewards(records), within, powers[:-1])
            last = Rows(rows.env, rows.number + steps - 1, rows.live)
            first, final = records[..., 0, :], rings.records[rings.record_index(last)]
            span = Rows(rows.env[..., None], rows.number[..., None] + offsets[:-1], within)
        values = self._values(rows, first, final, _EVERYTHING)
        for name in self._summed if span else ():
            values["extras"][name] = self._sums(self.columns["extras"][name], span, powers[:-1])
        terminated = final[..., BITS] & TERMINATED != 0
        batch = Transitions(
            **values,
            reward=reward,
            terminated=terminated,
            truncated=final[..., BITS] & TRUNCATED != 0,
            discount=torch.where(terminated | ~rows.live, 0, powers[steps]).float(),
            weight=weight,
            ids=rings.ids_of(rows),
            steps=steps.int(),
        )
        rings.fence.after(batch.as_dict())
        return batch

    def _sums(self, columns: Any, span: Any, powers: Any) -> Any:
        index = self._rings.column_index(span)[..., None]
        return map_arrays(lambda column: _total(column.gather(index), span.live, powers), columns)

    def steps(self, rows: Rows, picks: Mapping[str, Picks], mask: Any, weight: Any) -> Steps:
        records = self._rings.records[self._rings.record_index(rows)]
        bits = records[..., BITS]
        steps = Steps(
            **self._values(rows, records, records, picks),
            reward=_rewards(records).contiguous() if picks["reward"] else None,
            terminated=bits & TERMINATED != 0 if picks["terminated"] else None,
            truncated=bits & TRUNCATED != 0 if picks["truncated"] else None,
            ids=self._rings.ids_of(rows),
            first=rows.live & (bits < 1 << STEP_SHIFT),
            mask=mask & rows.live,
            weight=weight,
        )
        self._rings.fence.after(steps.as_dict())
        return steps

    def _values(self, rows: Rows, first: Any, final: Any, picks: Mapping[str, Picks]) -> Any:
        """The fields, of which `next_obs` is that of the records `final`."""
        rings, indexes = self._rings, {}
        if picks["action"] or picks["extras"]:
            indexes["values", 0] = rings.column_index(rows)[..., None]
        for name, records in ("obs", first), ("next_obs", final):
            for number, reel in enumerate(rings.reels if picks[name] else []):
                packed = records[..., FRAMES + number]
                slot = first_slot(packed).long()
                if name == "next_obs":
                    slot += torch.where(is_shift(packed), 1, reel.depth) if reel.depth > 1 else 1
                index = rings.frame_index(reel, rows.env, slot)
                blank = reel.slots * rings.envs
                indexes[name, number] = torch.where(rows.live[..., None], index, blank)
        indexes = dict(zip(indexes, settled(*indexes.values()), strict=True))

        def gathered(name: str, kind: str) -> Any:
            columns = self.columns[name.removeprefix("next_")]
            return _picked(columns, picks[name], lambda of: of.gather(indexes[kind, of.reel]))

        kinds = {"obs": "obs", "next_obs": "next_obs", "action": "values", "extras": "values"}
        return {name: gathered(name, kind) for name, kind in kinds.items()}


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
