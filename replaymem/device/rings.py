"""Where a `DeviceBuffer` keeps its rows.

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
from .columns import Column
from .compiling import Fence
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

    fields: list[int]
    depth: int
    slots: int


def pack_bits(step: Any, terminated: Any, truncated: Any) -> Any:
    return (step << STEP_SHIFT) + terminated * TERMINATED + truncated * TRUNCATED


def pack_frames(first: Any, shifts: Any) -> Any:
    """The slot of the oldest frame of a row's `obs`, and whether `next_obs` begins one later."""
    return first * 2 + shifts


def first_slot(packed: Any) -> Any:
    return packed >> 1


def is_shift(packed: Any) -> Any:
    return packed & 1 == 1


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
        groups = group_by_reel([column.depth for column in self.frames])
        for group, least in zip(groups, slots or [0] * len(groups), strict=True):
            depth = self.frames[group[0]].depth
            if (count := max(usual_slots(self.length, depth), least)) > _MOST_SLOTS:
                raise ValueError(f"an environment can have at most {_MOST_SLOTS:,} frames")
            for field in group:
                self.frames[field].reel = len(self.reels)
            self.reels.append(Reel(group, depth, count))
        with torch.inference_mode(False):
            self._allocate(spec["alpha"], device)

    def _allocate(self, alpha: float | None, device: Any) -> None:
        """Records lie by environment, so that a window's are neighbours. The rest lies by time."""
        sizes = [(column, self.reels[column.reel].slots) for column in self.frames]
        for column, slots in sizes + [(column, self.length) for column in self.columns]:
            column.allocate(slots * self.envs + 2, device)
            column.entries[-2:] = 0
        reels = len(self.reels)
        self.counts = torch.zeros((CURSORS + reels, self.envs), dtype=torch.int64, device=device)
        self.records = self.counts.new_zeros((self.blank + 2, FRAMES + reels), dtype=torch.int32)
        self.tree = None if alpha is None else Tree(self.blank + 2, alpha, device)
        self.fence = Fence(device)

    def tensors(self) -> list[Any]:
        entries = [column.entries for column in self.frames + self.columns]
        of_tree = self.tree.tensors() if self.tree else []
        return [*entries, *of_tree, self.counts, self.records, self.fence.flag]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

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
