"""Where a `DeviceBuffer` keeps its rows, and how a step of every environment is added.

Each environment has a ring of rows, and rings of frames that are a little longer. Its rows are
*numbered* from 0, and are live while ``tail <= number < head``. An add that needs frames which old
rows still use evicts those rows early. So nothing here depends on a value to know a shape.

Every array ends with two spare entries. Reads of rows that do not exist go to the *blank*, which
stays zero, and writes that must not happen go to the *bin*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._options import description
from .._options.spec import Spec
from .columns import Column, differ, settled
from .tree import Tree

# A row's record is int32: its reward's bits, its step and flags, and an entry for each reel.
REWARD, BITS, FRAMES = range(3)
TERMINATED, TRUNCATED, STEP_SHIFT = 1, 2, 2
LONGEST_EPISODE = 1 << 29
# What is kept of each environment. A cursor for each reel follows.
HEAD, TAIL, NEXT_STEP, SILENT_RESETS, LEFT_OUT, EVICTED_EARLY, CURSORS = range(7)

_SPARE_FOR = 50  # episodes of so many steps fill the rings of rows
_MOST_SLOTS = 1 << 30


class Rows(NamedTuple):
    """Where `live` is false, the numbers may be any, though `env` is an environment's."""

    env: Any
    number: Any
    live: Any


class Reel(NamedTuple):
    """The rings of frames of one stacked field, or of all the plain ones, which move together."""

    columns: list[Column]
    depth: int
    slots: int


class Step(NamedTuple):
    """Checked tensors with a row for each environment. The fields' are listed flat."""

    obs: list[Any]
    next_obs: list[Any]
    values: list[Any]
    reward: Any
    terminated: Any
    truncated: Any
    priority: Any  # None for the largest so far
    given: Any  # false for an environment that has no step to store
    ends: Any  # true for one whose episode ends, though it stores none
    spoilt: Any  # true for one whose step cannot be trusted

    def spread(self, envs: Any, count: int) -> Step:
        """Over all environments, from a row for each of `envs`. One that is repeated is spoilt."""
        places = torch.where((envs >= 0) & (envs < count), envs, count)
        zeros, rows = envs.new_zeros(count + 1), torch.arange(len(envs), device=envs.device)
        named = zeros.index_add(0, places, torch.ones_like(envs))
        source = zeros.index_put((places,), rows)[:count]

        def pick(part: Any) -> Any:
            if isinstance(part, list):
                return [pick(tensor) for tensor in part]
            return None if part is None else part.index_select(0, source)

        step = Step(*[pick(part) for part in self])
        # A number out of range may have been meant for any environment, so no step is safe.
        spoilt = (named[:count] > 1) | (named[count] > 0)
        is_named = named[:count] > 0
        given, ends = (step.given & is_named) | spoilt, step.ends & is_named
        return Step(*step[:7], given, ends, spoilt)


def usual_slots(rows: int, depth: int) -> int:
    """An episode's first state takes `depth` frames, and its last may too. So may one step."""
    return rows + (2 * depth - 1) * (rows // _SPARE_FOR) + 2 * depth


def group_by_reel(depths: list[int]) -> list[list[int]]:
    """The numbers of the observation's fields."""
    plain = [field for field, depth in enumerate(depths) if depth == 1]
    return [plain] * bool(plain) + [[field] for field, depth in enumerate(depths) if depth > 1]


class Rings:
    """`slots` has the least length of each reel, where that is more than the usual."""

    def __init__(self, spec: Spec, device: Any, slots: list[int] | None = None) -> None:
        self.envs, self.length = spec["num_envs"], spec["capacity"] // spec["num_envs"]
        self.blank = self.envs * self.length
        self.frames, actions, extras = (
            [Column(leaf) for _, leaf in description.leaves(name, spec["fields"][name])]
            for name in ["obs", "action", "extras"]
        )
        self.columns, self.reels = actions + extras, list[Reel]()
        self.groups = group_by_reel([column.depth for column in self.frames])
        for group, least in zip(self.groups, slots or [0] * len(self.groups), strict=True):
            depth = self.frames[group[0]].depth
            if (count := max(usual_slots(self.length, depth), least)) > _MOST_SLOTS:
                raise ValueError(f"an environment can have at most {_MOST_SLOTS:,} frames")
            for field in group:
                self.frames[field].reel = len(self.reels)
            self.reels.append(Reel([self.frames[field] for field in group], depth, count))
        with torch.inference_mode(False):
            self._allocate(spec["alpha"], device)

    def _allocate(self, alpha: float | None, device: Any) -> None:
        """Records lie by environment, so that a window's are neighbours. The rest lies by time."""
        sizes = [(column, reel.slots) for reel in self.reels for column in reel.columns]
        for column, slots in sizes + [(column, self.length) for column in self.columns]:
            column.allocate(slots * self.envs + 2, device)
            column.entries[-2:] = 0
        reels = len(self.reels)
        self.counts = torch.zeros((CURSORS + reels, self.envs), dtype=torch.int64, device=device)
        self.records = self.counts.new_zeros((self.blank + 2, FRAMES + reels), dtype=torch.int32)
        self.tree = None if alpha is None else Tree(self.blank + 2, alpha, device)

    @property
    def nbytes(self) -> int:
        tensors = [column.entries for column in self.frames + self.columns]
        tensors += [self.counts, self.records, *(self.tree.tensors() if self.tree else [])]
        return sum(tensor.nbytes for tensor in tensors)

    def arange(self, count: int) -> Any:
        return torch.arange(count, device=self.counts.device)

    def find(self, ids: Any) -> Rows:
        env, number = ids % self.envs, ids // self.envs
        live = (number >= self.counts[TAIL][env]) & (number < self.counts[HEAD][env])
        return Rows(env, number, live)

    def ids_of(self, rows: Rows) -> Any:
        return torch.where(rows.live, rows.number * self.envs + rows.env, -1)

    def record_index(self, rows: Rows, to_write: bool = False) -> Any:
        index = rows.env * self.length + rows.number % self.length
        return torch.where(rows.live, index, self.blank + to_write)

    def column_index(self, rows: Rows, to_write: bool = False) -> Any:
        index = rows.number % self.length * self.envs + rows.env
        return torch.where(rows.live, index, self.blank + to_write)

    def frame_index(self, reel: Reel, env: Any, first: Any) -> Any:
        """Of the frames of the states whose oldest are at the slots `first`, on one more axis."""
        slots = first[..., None] + self.arange(reel.depth) if reel.depth > 1 else first[..., None]
        return slots % reel.slots * self.envs + env[..., None]

    def add(self, step: Step) -> Any:
        """Returns the new ids. It evicts, writes and then counts, so Ctrl-C leaves no wrong row."""
        before, env = self.counts.clone(), self.arange(self.envs)
        obs, next_obs, values, spoilt = self._narrow(step)
        stores, spoilt = step.given & ~spoilt, step.given & spoilt
        rows, is_open = Rows(env, before[HEAD], stores), before[NEXT_STEP] > 0
        newest = [
            self.frame_index(reel, env, before[CURSORS + number] + reel.slots - reel.depth)
            for number, reel in enumerate(self.reels)
        ]
        *newest, in_columns, in_records = settled(
            *newest, self.column_index(rows, to_write=True), self.record_index(rows, to_write=True)
        )
        goes_on = is_open
        for column, state in zip(self.frames, obs, strict=True):
            goes_on = goes_on & ~differ(column.read(newest[column.reel]), state)

        tail = usual_tail = torch.maximum(before[TAIL], before[HEAD] + stores - self.length)
        indexes, places, cursors = [], [], []
        for number, (reel, (field, *_)) in enumerate(zip(self.reels, self.groups, strict=True)):
            shifts, cursor = torch.ones_like(stores), before[CURSORS + number]
            if reel.depth > 1:
                shifts = ~differ(obs[field][:, 1:], next_obs[field][:, :-1])
            first = cursor + reel.slots - goes_on * reel.depth
            following = first + torch.where(shifts, 1, reel.depth)
            is_new = ~shifts[:, None] | (self.arange(reel.depth) == reel.depth - 1)
            for slot, writes in (first, ~goes_on[:, None]), (following, is_new):
                index, bin = self.frame_index(reel, env, slot), reel.slots * self.envs + 1
                indexes.append(torch.where(stores[:, None] & writes, index, bin))
            count = (following + reel.depth - cursor - reel.slots) * stores
            tail = torch.maximum(tail, self._tail_after(before, number, count))
            places.append(first % reel.slots * 2 + shifts)
            cursors.append((cursor + count) % reel.slots)

        self.counts[TAIL] = tail
        indexes, steps = settled(*indexes), before[NEXT_STEP] * goes_on
        for column, state, next_state in zip(self.frames, obs, next_obs, strict=True):
            column.entries.index_put_((indexes[2 * column.reel],), state)
            column.entries.index_put_((indexes[2 * column.reel + 1],), next_state)
        for column, entries in zip(self.columns, values, strict=True):
            column.entries.index_put_((in_columns,), entries[:, 0])
        bits = (steps << STEP_SHIFT) + step.terminated * TERMINATED + step.truncated * TRUNCATED
        record = [step.reward.view(torch.int32), bits.int(), *[place.int() for place in places]]
        self.records.index_put_((in_records,), torch.stack(record, 1))
        if self.tree is not None:
            self._prioritize(self.tree, rows, step.priority, before[TAIL], tail)

        ended = step.terminated | step.truncated
        next_step = torch.where(stores, (steps + 1) % LONGEST_EPISODE * ~ended, before[NEXT_STEP])
        counts = [
            before[HEAD] + stores,
            tail,
            next_step * ~(step.ends | spoilt),
            before[SILENT_RESETS] + (stores & is_open & ~goes_on),
            before[LEFT_OUT] + spoilt,
            before[EVICTED_EARLY] + tail - usual_tail,
        ]
        self.counts.copy_(torch.stack(counts + cursors))
        return self.ids_of(rows)

    def _narrow(self, step: Step) -> tuple[list[Any], list[Any], list[Any], Any]:
        """The entries of each field, and which environments have a value that cannot be kept."""
        spoilt, entries = step.spoilt | ~step.reward.isfinite(), []
        if self.tree is not None and step.priority is not None:
            spoilt = spoilt | self.tree.refuses(step.priority)
        columns = self.frames + self.frames + self.columns
        for column, value in zip(columns, step.obs + step.next_obs + step.values, strict=True):
            stored, lost = column.narrow(value)
            entries.append(column.split(stored))
            spoilt = spoilt if lost is None else spoilt | lost
        fields = len(self.frames)
        return entries[:fields], entries[fields : 2 * fields], entries[2 * fields :], spoilt

    def _tail_after(self, before: Any, number: int, count: Any) -> Any:
        """Past the rows whose frames the next `count` overwrite. Each row has one of its own."""
        reel = self.reels[number]
        numbers = before[TAIL][:, None] + self.arange(2 * reel.depth)
        oldest = Rows(self.arange(self.envs)[:, None], numbers, numbers < before[HEAD][:, None])
        first = self.records[self.record_index(oldest), FRAMES + number] >> 1
        ahead = (first + reel.slots - before[CURSORS + number][:, None]) % reel.slots
        return before[TAIL] + (oldest.live & (ahead < count[:, None])).sum(1)

    def _prioritize(self, tree: Tree, new: Rows, priority: Any, old_tail: Any, tail: Any) -> None:
        most = 2 * max(reel.depth for reel in self.reels)
        numbers = old_tail[:, None] + self.arange(most)
        is_replaced = new.live[:, None] & (numbers + self.length == new.number[:, None])
        gone = Rows(new.env[:, None], numbers, (numbers < tail[:, None]) & ~is_replaced)
        leaves = [self.record_index(rows, to_write=True).flatten() for rows in (new, gone)]
        priority = torch.where(new.live, tree.largest if priority is None else priority, 0)
        tree.set(torch.cat(leaves), torch.cat([priority, priority.new_zeros(self.envs * most)]))
