"""A device's rings as blocks, so that its checkpoints are a host buffer's.

There, ids are consecutive and bfloat16 is float32. The counter "device" keeps what a
`DeviceBuffer` needs besides to come back as it was.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._options import description
from .._options.spec import Spec
from ..blocks import Block, Export, Mark
from . import choosing
from .columns import Column
from .rings import (
    BITS,
    EVICTED_EARLY,
    FRAMES,
    HEAD,
    LEFT_OUT,
    REWARD,
    SILENT_RESETS,
    STEP_SHIFT,
    TAIL,
    TERMINATED,
    TRUNCATED,
    Rings,
    Rows,
    first_slot,
    is_shift,
)
from .stream import Stream

_BLOCK_BYTES = 32 << 20


def export(rings: Rings, spec: Spec, stream: Stream, counters: dict[str, int]) -> Export:
    """The rings must stay as they are until its blocks have been taken."""
    rows, counts = _Listing(rings), rings.counts.cpu().numpy()
    spec, narrow = _widened(spec)
    largest = 1.0 if rings.tree is None else float(rings.tree.largest)
    head, tail, state = int(counts[HEAD].sum()), int(counts[TAIL].sum()), stream.state.tolist()
    note = {
        "tails": counts[TAIL].tolist(),
        "slots": [reel.slots for reel in rings.reels],
        "bfloat16": narrow,
        "stream": state,
        "counts": [*counts[[LEFT_OUT, EVICTED_EARLY]].sum(1).tolist(), counters["refused"]],
    }
    for_host = {
        "head": head,
        "tail": tail,
        "silent_resets": int(counts[SILENT_RESETS].sum()),
        "stale_updates": counters["stale_updates"],
        "relabelled": counters["relabelled"],
        "max_priority": largest,
        "max_mass": largest ** (spec["alpha"] or 0),
        "device": note,
    }
    words = np.random.SeedSequence(state).generate_state(4, np.uint64).tolist()
    random_state = {"entropy": state[0], "spawn_key": [], "forks": 0, "words": words}
    lengths = {"episode_first": int(rows.starts.sum())}
    for field, column in enumerate(rings.frames):
        lengths[f"frames_{field}"] = int(rows.frame_counts(column.reel, slice(None)).sum())
    blocks = rows.blocks(spec["alpha"])
    return Export(spec, for_host, random_state, tail, blocks, lengths=lengths, mark=Mark(head))


def _widened(spec: Spec) -> tuple[Spec, list[str]]:
    """With float32 for bfloat16, and the names of those fields."""
    spec, narrow = copy.deepcopy(spec), []
    for root, fields in spec["fields"].items():
        for name, leaf in description.leaves(root, fields):
            if leaf["store"] == "bfloat16":
                leaf["store"] = "float32"
                narrow.append(name)
    return spec, narrow


class _Listing:
    """On the host, what is known of each live row, oldest first."""

    def __init__(self, rings: Rings) -> None:
        self._rings, counts = rings, rings.counts.cpu().numpy()
        self._number, self._env = np.divmod(choosing.live_ids(rings), rings.envs)
        index = self._env * rings.length + self._number % rings.length
        self._records = rings.records.cpu().numpy()[index]
        self._steps = (self._records[:, BITS] >> STEP_SHIFT).astype(np.int64)
        tails, places = counts[TAIL], np.arange(len(self._env))
        self.starts = (self._steps == 0) | (self._number == tails[self._env])
        by_env = np.argsort(self._env, kind="stable")
        self._links = np.zeros(len(places), np.uint32)
        self._links[by_env[:-1]] = np.diff(by_env) * ~self.starts[by_env[1:]]
        # Each environment's evicted rows take a run of the ids before the oldest.
        evicted = tails.cumsum()[self._env] - self._steps
        self._first_ids = np.where(self._steps, evicted, tails.sum() + places)

    def _shifts(self, reel: int, some: slice) -> Any:
        return is_shift(self._records[some, FRAMES + reel])

    def frame_counts(self, reel: int, some: slice) -> Any:
        depth = self._rings.reels[reel].depth
        return np.where(self._shifts(reel, some), 1, depth) + self.starts[some] * depth

    def blocks(self, alpha: float | None) -> Iterator[Block]:
        rings = self._rings
        most = sum(2 * of.depth * of.entry_bytes for of in rings.frames + rings.columns)
        count = _BLOCK_BYTES // (most + 1) + 1
        for start in range(0, len(self._env), count):
            yield self._block(slice(start, start + count), alpha)

    def _block(self, some: slice, alpha: float | None) -> Block:
        rings, env, starts = self._rings, self._env[some], self.starts[some]
        bits = self._records[some, BITS]
        block: Block = {
            "reward": self._records[some, REWARD].copy().view(np.float32),
            "next": self._links[some],
            "terminated": bits & TERMINATED != 0,
            "truncated": bits & TRUNCATED != 0,
            "episode_first": self._first_ids[some][starts],
            "episode_step": self._steps[some][starts],
            "episode_track": env[starts].astype(np.uint32) + 1,
            "episode_break": np.zeros(starts.sum(), bool),
        }
        rows = Rows(*map(self._send, [env, self._number[some], np.ones(len(env), bool)]))
        if rings.tree is not None and alpha is not None:
            found = rings.tree.priorities[rings.record_index(rows)].cpu().numpy().astype(np.float64)
            block |= {"priority": found, "mass": np.where(found > 0, found**alpha, 0)}
        for number, column in enumerate(rings.columns):
            block[f"column_{number}"] = _bytes_of(column, rings.column_index(rows))
        for field, column in enumerate(rings.frames):
            reel, counts = rings.reels[column.reel], self.frame_counts(column.reel, some)
            first = first_slot(self._records[some, FRAMES + column.reel]) + ~starts * reel.depth
            index = runs(first, counts) % reel.slots * rings.envs + env.repeat(counts)
            block[f"frames_{field}"] = _bytes_of(column, self._send(index))
            if reel.depth > 1:
                block[f"shifted_{field}"] = self._shifts(column.reel, some)
        return block

    def _send(self, array: NDArray[Any]) -> Any:
        return torch.from_numpy(array).to(self._rings.counts.device)


def runs(firsts: NDArray[Any], counts: NDArray[Any]) -> NDArray[np.int64]:
    """So many consecutive numbers from each first one."""
    numbers: NDArray[np.int64] = (firsts - counts.cumsum() + counts).repeat(counts)
    return numbers + np.arange(len(numbers))


def _bytes_of(column: Column, index: Any) -> NDArray[np.uint8]:
    entries = column.read(index).cpu()
    wide = entries.float() if entries.dtype == torch.bfloat16 else entries
    found: NDArray[np.uint8] = wide.numpy().ravel().view(np.uint8)
    return found
