"""Adds a step of every environment to the rings, by the same operations whatever the values."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .columns import differ
from .compiling import once_written, settled
from .rings import (
    CURSORS,
    EVICTED_EARLY,
    FRAMES,
    HEAD,
    LEFT_OUT,
    LONGEST_EPISODE,
    NEXT_STEP,
    SILENT_RESETS,
    TAIL,
    Rings,
    Rows,
    first_slot,
    pack_bits,
    pack_frames,
)


class Step(NamedTuple):
    """Checked tensors with a row for each environment. The fields' are listed flat."""

    obs: list[Any]
    next_obs: list[Any]
    values: list[Any]
    reward: Any
    terminated: Any
    truncated: Any
    priority: Any  # None for the largest so far
    skip: Any


class _Writes(NamedTuple):
    """What a step does to one reel."""

    # Where each frame goes. One that is stored already goes where the newest then does, since in
    # the bin all threads would contend for it.
    obs: Any
    next_obs: Any
    packed: Any  # for the record
    cursor: Any
    tail: Any


def add(rings: Rings, step: Step, envs: Any = None) -> Any:
    """Returns the new ids. It evicts, writes and then counts, so Ctrl-C leaves no wrong row."""
    if envs is None:
        present, misnamed = torch.ones_like(step.skip), torch.zeros_like(step.skip)
    else:
        step, present, misnamed = _spread(step, envs, rings.envs)
    step, unfit = _narrow(rings, step)
    spoilt = misnamed | (present & ~step.skip & unfit)
    ends = spoilt | (present & step.skip)
    before, stores = rings.counts.clone(), rings.fence.before(present & ~ends)
    is_open = before[NEXT_STEP] > 0

    goes_on = is_open & _is_newest_state(rings, before, step.obs)
    plans = [_plan(rings, before, n, step, stores, goes_on) for n in range(len(rings.reels))]
    tail = usual_tail = torch.maximum(before[TAIL], before[HEAD] + stores - rings.length)
    for plan in plans:
        tail = torch.maximum(tail, plan.tail)
    steps = before[NEXT_STEP] * goes_on
    next_step = (steps + 1) % LONGEST_EPISODE * ~(step.terminated | step.truncated)
    counts = [
        before[HEAD] + stores,
        tail,
        torch.where(stores, next_step, before[NEXT_STEP] * ~ends),
        before[SILENT_RESETS] + (stores & is_open & ~goes_on),
        before[LEFT_OUT] + spoilt,
        before[EVICTED_EARLY] + tail - usual_tail,
        *[plan.cursor for plan in plans],
    ]
    rows = Rows(rings.arange(rings.envs), before[HEAD], stores)
    bits = pack_bits(steps, step.terminated, step.truncated)
    # All that follows from the old counts, or the compiler would change them only at the end.
    after, ids, numbers, leaves, *places = settled(
        torch.stack(counts),
        rings.ids_of(rows),
        torch.stack([bits, *[plan.packed for plan in plans]], 1),
        _changed_leaves(rings, rows, before[TAIL], tail),
        rings.column_index(rows, to_write=True),
        rings.record_index(rows, to_write=True),
        *[index for plan in plans for index in (plan.obs, plan.next_obs)],
    )

    rings.counts.index_put_((rings.arange(1) + TAIL,), after[TAIL, None])
    _write(rings, step, numbers, [once_written([rings.counts], index) for index in places])
    if (tree := rings.tree) is not None:
        given = torch.where(ids >= 0, tree.largest if step.priority is None else step.priority, 0)
        priorities = torch.cat([given, given.new_zeros(len(leaves) - rings.envs)])
        rings.fence.after(tree.set(once_written([rings.counts], leaves), priorities))
    rings.counts.index_put_((once_written(rings.tensors(), rings.arange(len(after))),), after)
    return ids.clone()


def _spread(step: Step, envs: Any, count: int) -> tuple[Step, Any, Any]:
    """From a row for each of `envs`: the step of all, who has one, and whose is in doubt."""
    places = torch.where((envs >= 0) & (envs < count), envs, count)
    zeros, rows = envs.new_zeros(count + 1), torch.arange(len(envs), device=envs.device)
    named = zeros.index_add(0, places, torch.ones_like(envs))
    source = zeros.index_put((places,), rows)[:count]

    def pick(part: Any) -> Any:
        if isinstance(part, list):
            return [pick(tensor) for tensor in part]
        return None if part is None else part.index_select(0, source)

    # A number that is out of range may have been meant for any environment.
    misnamed = (named[:count] > 1) | (named[count] > 0)
    return Step(*[pick(part) for part in step]), named[:count] > 0, misnamed


def _narrow(rings: Rings, step: Step) -> tuple[Step, Any]:
    """The step with its fields as entries, and who has a value that cannot be kept."""
    unfit, parts = ~step.reward.isfinite(), []
    if rings.tree is not None and step.priority is not None:
        unfit = unfit | rings.tree.refuses(step.priority)
    for columns, values in [
        (rings.frames, step.obs),
        (rings.frames, step.next_obs),
        (rings.columns, step.values),
    ]:
        entries = []
        for column, value in zip(columns, values, strict=True):
            stored, lost = column.narrow(value)
            entries.append(column.split(stored))
            unfit = unfit if lost is None else unfit | lost
        parts.append(entries)
    return step._replace(obs=parts[0], next_obs=parts[1], values=parts[2]), unfit


def _is_newest_state(rings: Rings, before: Any, obs: list[Any]) -> Any:
    env, indexes = rings.arange(rings.envs), []
    for number, reel in enumerate(rings.reels):
        first = before[CURSORS + number] + (reel.slots - reel.depth)
        indexes.append(rings.frame_index(reel, env, first))
    indexes, differs = settled(*indexes), False
    for column, state in zip(rings.frames, obs, strict=True):
        differs = differ(column.read(indexes[column.reel]), state) | differs
    return ~differs


def _plan(rings: Rings, before: Any, number: int, step: Step, stores: Any, goes_on: Any) -> _Writes:
    reel, cursor, env = rings.reels[number], before[CURSORS + number], rings.arange(rings.envs)
    shifts = torch.ones_like(stores)
    if reel.depth > 1:
        (field,) = reel.fields
        shifts = ~differ(step.obs[field][:, 1:], step.next_obs[field][:, :-1])
    # Slots are counted on from `cursor` here, and wrap only as they become indexes.
    first = cursor - goes_on * reel.depth
    following = first + torch.where(shifts, 1, reel.depth)
    count, bin = (following + reel.depth - cursor) * stores, reel.slots * rings.envs + 1
    places = rings.frame_index(reel, env, following)
    newest = torch.where(stores[:, None], places[:, -1:], bin)
    return _Writes(
        obs=torch.where((stores & ~goes_on)[:, None], rings.frame_index(reel, env, first), newest),
        next_obs=torch.where((stores & ~shifts)[:, None], places, newest),
        packed=pack_frames(first % reel.slots, shifts),
        cursor=(cursor + count) % reel.slots,
        tail=_tail_after(rings, before, number, count),
    )


def _tail_after(rings: Rings, before: Any, number: int, count: Any) -> Any:
    """Past the rows whose frames the next `count` overwrite. Each row has one of its own."""
    reel = rings.reels[number]
    numbers = before[TAIL][:, None] + rings.arange(2 * reel.depth)
    oldest = Rows(rings.arange(rings.envs)[:, None], numbers, numbers < before[HEAD][:, None])
    first = first_slot(rings.records[rings.record_index(oldest), FRAMES + number])
    ahead = (first - before[CURSORS + number][:, None]) % reel.slots
    return before[TAIL] + (oldest.live & (ahead < count[:, None])).sum(1)


def _write(rings: Rings, step: Step, numbers: Any, places: list[Any]) -> None:
    in_columns, in_records, *in_reels = places
    for column, state, next_state in zip(rings.frames, step.obs, step.next_obs, strict=True):
        of_state, of_next = in_reels[2 * column.reel : 2 * column.reel + 2]
        column.entries.index_put_((of_state,), state)
        if column.depth > 1:
            column.entries.index_put_((of_next[:, :-1],), next_state[:, :-1])
        column.entries.index_put_((of_next[:, -1],), next_state[:, -1])
    for column, entries in zip(rings.columns, step.values, strict=True):
        column.entries.index_put_((in_columns,), entries[:, 0])
    record = torch.cat([step.reward.view(torch.int32)[:, None], numbers.int()], 1)
    rings.records.index_put_((in_records,), record)


def _changed_leaves(rings: Rings, new: Rows, old_tail: Any, tail: Any) -> Any:
    """Those of the new rows, and then those of any that were evicted early."""
    if rings.tree is None:
        return tail[:0]
    most = 2 * max([reel.depth for reel in rings.reels])
    numbers = old_tail[:, None] + rings.arange(most)
    is_replaced = new.live[:, None] & (numbers + rings.length == new.number[:, None])
    gone = Rows(new.env[:, None], numbers, (numbers < tail[:, None]) & ~is_replaced)
    return torch.cat([rings.record_index(rows, to_write=True).flatten() for rows in (new, gone)])
