"""Puts every row of a host buffer into a device's rings, which are made long enough for them."""

from __future__ import annotations

import copy
import heapq
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._options import description
from .._options.spec import Spec, arguments
from .._util.coerce import to_count
from ..batches import Locations
from ..blocks import Block, Export
from ..buffer import ReplayBuffer
from .columns import Column
from .exporting import runs
from .inputs import to_priorities
from .rings import (
    CURSORS,
    HEAD,
    LONGEST_EPISODE,
    TAIL,
    Rings,
    group_by_reel,
    pack_bits,
    pack_frames,
)

_QUIET_GROWTH = 1.25


def on_host(export: Export, capacity: int | None = None) -> ReplayBuffer:
    """The newest rows, with their frames decoded. The host's engine checks all that it is given."""
    saved, rows = export.spec, max(export.counters["head"] - export.first, 1)
    options = {"capacity": min(rows, capacity or rows), "compress": False, "limit": None}
    options["num_envs"] = max(saved["num_envs"], saved["past_envs"])
    buffer = ReplayBuffer(**arguments(saved | options))
    buffer._import(export)
    return buffer


def check_note(note: Any) -> dict[str, Any]:
    """The counter "device" of a checkpoint. That of a host buffer has none."""
    if note is None:
        return {}
    lists = ["tails", "slots", "stream", "counts"]
    checked = {name: [to_count(name, n, most=1 << 62) for n in note[name]] for name in lists}
    if (len(checked["stream"]), len(checked["counts"])) != (2, 3):
        raise ValueError("its counters do not fit a DeviceBuffer")
    return checked | {"bfloat16": list(note["bfloat16"])}


class Plan:
    """Where each row and frame of a paused buffer will lie, in rings of `spec` and `slots`."""

    def __init__(self, source: ReplayBuffer, saved: Spec, changes: Spec, note: Any) -> None:
        where, self._priorities = source.locate(source.ids()), source.priorities(source.ids())
        self.spec = _for_device(saved | changes, note.get("bfloat16", ()))
        self.slots: list[int] = []
        envs, self._starts = self.spec["num_envs"], where.before == 0
        self._env = _deal_out(where, envs, keeps=envs == saved["num_envs"])
        self._sizes = np.bincount(self._env, minlength=envs)
        self.spec["capacity"] = _capacity_for(self._sizes, self.spec["capacity"])
        is_as_saved = bool(note) and envs == len(note["tails"])
        self._number_rows(where, note["tails"] if is_as_saved else 0)
        obs = description.leaves("obs", self.spec["fields"]["obs"])
        depths = [leaf["frame_stack"] for _, leaf in obs]
        source._export(lambda export: self._plan_frames(depths, export.added))
        if is_as_saved and "capacity" not in changes:
            self.slots = [max(pair) for pair in zip(self.slots, note["slots"], strict=True)]

    def _number_rows(self, where: Locations, saved_tails: Any) -> None:
        """Each environment's in turn, with every episode's together."""
        _, first_rows, episode_of = np.unique(where.episode, True, True)
        self._order = np.lexsort((first_rows[episode_of], self._env))
        ranks = self._before(np.ones_like(self._env))
        # Only an environment's oldest episode can have lost its first steps.
        self._steps = np.where(ranks == where.before, where.step, where.before)
        if self._steps.max(initial=0) >= LONGEST_EPISODE:
            self._steps = where.before
        tails = np.zeros_like(self._sizes)
        tails[self._env[ranks == 0]] = self._steps[ranks == 0]
        self._tails = np.maximum(tails, np.minimum(saved_tails, (1 << 62) // len(tails)))
        self._number = self._tails[self._env] + ranks

    def _before(self, counts: NDArray[Any]) -> NDArray[np.int64]:
        """For each row, the sum of `counts` over the earlier rows of its environment."""
        sums, found = counts[self._order].cumsum() - counts[self._order], np.empty_like(self._env)
        firsts = (self._sizes.cumsum() - self._sizes).repeat(self._sizes)
        found[self._order] = sums - sums[firsts]
        return found

    def _plan_frames(self, depths: list[int], blocks: Iterable[Block]) -> None:
        stacked = [field for field, depth in enumerate(depths) if depth > 1]
        shifts, start = {field: np.empty(len(self._env), bool) for field in stacked}, 0
        for block in blocks if stacked else []:
            some = slice(start, start := start + len(block["next"]))
            for field in stacked:
                shifts[field][some] = block[f"shifted_{field}"]
        self._reels = []
        for field, *_ in group_by_reel(depths):
            shifted = shifts.get(field, np.ones(len(self._env), bool))
            counts = np.where(shifted, 1, depths[field]) + self._starts * depths[field]
            totals = np.bincount(self._env, counts, len(self._sizes)).astype(np.int64)
            self._reels.append((shifted, counts, self._before(counts), totals))
            self.slots.append(int(totals.max()))

    def fill(self, rings: Rings, export: Export) -> None:
        start, device = 0, rings.counts.device
        for block in export.added:
            self._take(rings, block, slice(start, start := start + len(block["next"])))
        counts = np.zeros(rings.counts.shape, np.int64)
        counts[TAIL], counts[HEAD] = self._tails, self._tails + self._sizes
        for number, (reel, (*_, totals)) in enumerate(zip(rings.reels, self._reels, strict=True)):
            counts[CURSORS + number] = totals % reel.slots
        rings.counts.copy_(torch.from_numpy(counts))
        if rings.tree is not None:
            largest = export.counters["max_priority"]
            if largest > rings.tree.most:
                raise ValueError(
                    f"the largest priority is {largest:g}, and with alpha={rings.tree.alpha} a "
                    f"device's limit is {rings.tree.most:g}"
                )
            rings.tree.largest.copy_(to_priorities("max_priority", largest, (), device))
            rings.tree.sum_all()

    def _take(self, rings: Rings, block: Block, some: slice) -> None:
        env, position = self._env[some], self._number[some] % rings.length
        bits = pack_bits(self._steps[some], block["terminated"], block["truncated"])
        record = [block["reward"].view(np.int32), bits]
        for number, column in enumerate(rings.columns):
            _write(column, position * rings.envs + env, block[f"column_{number}"])
        for reel, plan in zip(rings.reels, self._reels, strict=True):
            shifted, counts, cursors = (part[some] for part in plan[:3])
            record.append(pack_frames(cursors - ~self._starts[some] * reel.depth, shifted))
            index = runs(cursors, counts) * rings.envs + env.repeat(counts)
            for field in reel.fields:
                _write(rings.frames[field], index, block[f"frames_{field}"])
        device = rings.counts.device
        leaves = torch.from_numpy(env * rings.length + position).to(device)
        rings.records[leaves] = torch.from_numpy(np.stack(record, 1).astype(np.int32)).to(device)
        if rings.tree is not None:
            priorities = to_priorities("priority", self._priorities[some], env.shape, device)
            rings.tree.priorities[leaves] = priorities


def _for_device(saved: Spec, in_bfloat16: Iterable[str]) -> Spec:
    spec: Spec = copy.deepcopy(saved) | {"compress": False, "limit": None, "past_envs": 0}
    for root, fields in spec["fields"].items():
        for name, leaf in description.leaves(root, fields):
            leaf["store"] = "bfloat16" if name in in_bfloat16 else leaf["store"]
    return spec


def _capacity_for(sizes: NDArray[np.int64], asked: int) -> int:
    envs, most = len(sizes), int(sizes.max())
    if envs * most > _QUIET_GROWTH * asked:
        warnings.warn(
            f"the capacity grows from {asked:,} to {envs * most:,}, since each of {envs:,} "
            f"environments gets an equal share, and one must hold {most:,} rows; with a smaller "
            "num_envs=, whole episodes are dealt out among those",
            stacklevel=5,
        )
    return envs * max(asked // envs, most, 1)


def _write(column: Column, index: NDArray[np.int64], data: NDArray[np.uint8]) -> None:
    if len(data):
        values, device = torch.from_numpy(data.copy()), column.entries.device
        if column.store == torch.bfloat16:
            values = values.view(torch.float32).bfloat16().view(torch.uint8)
        column.entries[torch.from_numpy(index).to(device)] = column.from_bytes(values).to(device)


def _deal_out(where: Locations, envs: int, keeps: bool) -> NDArray[np.int64]:
    """Each row's environment. An episode that cannot keep its own goes to the emptiest."""
    env = np.where(keeps & (where.env < envs), where.env, -1)
    _, first_rows, episode_of, lengths = np.unique(where.episode[env < 0], True, True, True)
    loads = np.bincount(env[env >= 0], minlength=envs).tolist()
    emptiest, chosen = sorted(zip(loads, range(envs), strict=True)), np.empty_like(lengths)
    for episode in first_rows.argsort().tolist():
        load, chosen[episode] = emptiest[0]
        heapq.heapreplace(emptiest, (load + int(lengths[episode]), emptiest[0][1]))
    env[env < 0] = chosen[episode_of]
    return env
