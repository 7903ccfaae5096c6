"""From rows to the other rows of their episodes. Nothing here reads anything back."""

from __future__ import annotations

from typing import Any

import torch

from ..batches import Locations
from .rings import BITS, HEAD, NEXT_STEP, STEP_SHIFT, TAIL, TERMINATED, Rings, Rows


def following(rings: Rings, rows: Rows, length: int) -> tuple[Any, Any]:
    """On one more axis: the records of the next rows, and whether each is of the same episode."""
    offsets = rings.arange(length)
    numbers = rows.number[..., None] + offsets
    live = rows.live[..., None] & (numbers < rings.counts[HEAD][rows.env][..., None])
    records = rings.records[rings.record_index(Rows(rows.env[..., None], numbers, live))]
    # A row of a later episode has come fewer steps than it lies ahead.
    return records, live & (records[..., BITS] >> STEP_SHIFT >= offsets)


def count_steps(records: Any, reached: Any) -> Any:
    """Of n-step windows, which also end at a terminal step in mid-episode."""
    length = reached.shape[-1]
    offsets = torch.arange(length, device=reached.device)
    stops = torch.where(records[..., BITS] & TERMINATED != 0, offsets + 1, length)
    return torch.where(reached, stops, offsets).amin(-1)


def steps_of(rings: Rings, rows: Rows) -> Any:
    return (rings.records[rings.record_index(rows), BITS] >> STEP_SHIFT).long()


def rows_before(rings: Rings, rows: Rows, across: bool) -> Any:
    older = (rows.number - rings.counts[TAIL][rows.env]) * rows.live
    return older if across else torch.minimum(older, steps_of(rings, rows))


def rows_after(rings: Rings, rows: Rows, across: bool) -> Any:
    newer = (rings.counts[HEAD][rows.env] - 1 - rows.number) * rows.live
    if across:
        return newer
    after = torch.zeros_like(newer)
    for bit in range((rings.length - 1).bit_length() - 1, -1, -1):  # a binary search
        tried = after + (1 << bit)
        reached = steps_of(rings, Rows(rows.env, rows.number + tried, tried <= newer)) >= tried
        after = torch.where(reached, tried, after)
    return after


def move(rows: Rows, offsets: Any, before: Any, after: Any) -> tuple[Rows, Any]:
    """The rows at those offsets or else the nearest, and which were reached."""
    moves = offsets.clamp(-before, after)
    env, number, live = torch.broadcast_tensors(rows.env, rows.number + moves, rows.live)
    return Rows(env, number, live), live & (moves == offsets)


def window(rings: Rings, rows: Rows, before: int, length: int, across: bool) -> tuple[Rows, Any]:
    """`move` by consecutive offsets, on one more axis. It needs no search."""
    if across:
        after = rows_after(rings, rows, True)
    else:
        after = (following(rings, rows, min(length, rings.length))[1].sum(-1) - 1).clamp(min=0)
    reach = rows_before(rings, rows, across)[..., None], after[..., None]
    starts = Rows(rows.env[..., None], rows.number[..., None], rows.live[..., None])
    return move(starts, rings.arange(before + length) - before, *reach)


def locate(rings: Rings, rows: Rows) -> Locations:
    step, after = steps_of(rings, rows), rows_after(rings, rows, False)
    is_newest = rows.number + after + 1 == rings.counts[HEAD][rows.env]
    return Locations(
        env=rows.env,
        episode=rings.ids_of(Rows(rows.env, rows.number - step, rows.live)),
        step=step,
        before=rows_before(rings, rows, False),
        after=after,
        open=rows.live & is_newest & (rings.counts[NEXT_STEP][rows.env] > 0),
    )
