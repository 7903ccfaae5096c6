"""Streams a checkpoint back as an export, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._files.archive import ArchiveReader, Member
from .._files.versions import CHECKPOINT
from .._options import spec
from .._options.description import Description, frame_shape, is_jpeg
from ..blocks import Block, Export, count_frames
from .members import EPISODES, leaves, row_forms
from .texts import with_texts

_BLOCK_BYTES, _BLOCK_ROWS = 2 << 20, 1 << 14
_BEST_RATIO = 256 * 16  # LZ4's, on the key frames alone
_OPTIONAL = ("priority", "episode_break")


class Reader(ArchiveReader):
    """Nothing that it gives may be used before its `with` block has ended without an error."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        super().__init__(file, name, CHECKPOINT)

    def export(self) -> Export:
        """Each member's size is checked now, before any memory is laid out for its contents."""
        counters, (options, _) = dict(self.manifest["counters"]), spec.from_manifest(self.manifest)
        rows, has_episodes = counters["head"] - counters["tail"], self.manifest["version"] > 1
        if not 0 <= rows <= self.size:
            raise ValueError(f"it claims {rows:,} rows in {self.size:,} bytes")
        if rows > options["capacity"]:
            raise ValueError(f"it claims {rows:,} rows, which is more than its capacity")
        by_row = self._members_of(row_forms(options, rows))
        starts = _find_starts(self.member("next", np.uint32, (rows,)), rows)
        count, by_episode = int(np.count_nonzero(starts)), {}
        if has_episodes:
            by_episode = self._members_of({n: (dtype, (count,)) for n, dtype in EPISODES.items()})
        else:
            counters["known_from"] = counters["head"]
        fields = [_Frames(self, *each, rows, count) for each in enumerate(leaves(options, "obs"))]
        self.check_as_read(max([*by_row.values(), *(f.values for f in fields)], key=len))
        blocks = _blocks(counters["tail"], starts, by_row, by_episode, fields)
        blocks = with_texts(self, options, blocks)
        return Export(options, counters, self.manifest["random_state"], counters["tail"], blocks)

    def _members_of(self, forms: dict[str, Any]) -> dict[str, Member]:
        wanted = [name for name in forms if name not in _OPTIONAL or self.has(name)]
        return {name: self.member(name, *forms[name]) for name in wanted}


def _find_starts(links: Member, rows: int) -> NDArray[np.bool_]:
    """The rows that no other links to."""
    starts = np.ones(rows, bool)
    for first in range(0, rows, _BLOCK_ROWS):
        some = links.read(min(_BLOCK_ROWS, rows - first))
        linking = np.flatnonzero(some != 0)  # several times as fast on bools
        targets = first + linking + some[linking]
        if len(wild := linking[targets >= rows]):
            raise ValueError(f"row {first + wild[0]} links to a row that cannot follow it")
        starts[targets] = False
    return starts


class _Frames:
    """The members of one observation field."""

    def __init__(
        self, reader: Reader, field: int, leaf: Description, rows: int, episodes: int
    ) -> None:
        self._field, self._depth, shape = field, int(leaf["frame_stack"]), frame_shape(leaf)
        self.frame_bytes = math.prod(shape) * (
            1 if is_jpeg(leaf) else np.dtype(leaf["store"]).itemsize
        )
        is_packed = is_jpeg(leaf) or reader.has(f"packed_{field}")
        has_deltas = is_packed and reader.manifest["version"] > 1
        self._shifts, self._bases = np.zeros(0, bool), np.zeros(episodes, np.uint8)
        if self._depth > 1:
            self._shifts = reader.member(f"shifted_{field}", np.bool_, (rows,)).read(rows)
        if has_deltas:
            self._bases = reader.member(f"bases_{field}", np.uint8, (episodes,)).read(episodes)
        count = self._count(rows, episodes)
        self._sizes = self._ages = None
        if not is_packed:
            self.values = reader.member(f"frames_{field}", leaf["store"], (count, *shape))
            return
        self._sizes = reader.member(f"sizes_{field}", np.uint32, (count,)).read(count)
        self._ages = reader.member(f"ages_{field}", np.uint8, (count,)) if has_deltas else None
        size = int(self._sizes.sum(dtype=np.int64))
        if size < count * (self.frame_bytes // _BEST_RATIO):
            raise ValueError(f"packed_{field} is too small for frames of shape {shape}")
        self.values = reader.member(f"packed_{field}", np.uint8, (size,))

    def _count(self, rows: int, episodes: int) -> int:
        return count_frames(self._depth, self._shifts, self._bases, rows, episodes)

    def bytes_of(self, starts: NDArray[np.bool_]) -> int:
        """Those of the next rows' frames, if none is compressed."""
        return self._count(len(starts), int(np.count_nonzero(starts))) * self.frame_bytes

    def read(self, rows: int, episodes: int) -> Block:
        frames = self._count(rows, episodes)
        shifts, self._shifts = self._shifts[:rows], self._shifts[rows:]
        bases, self._bases = self._bases[:episodes], self._bases[episodes:]
        members = {"shifted": shifts} if self._depth > 1 else {}
        if self._sizes is None:
            members["frames"] = self.values.read_bytes(frames)
        else:
            sizes, self._sizes = self._sizes[:frames], self._sizes[frames:]
            ages = np.zeros(frames, np.uint8) if self._ages is None else self._ages.read(frames)
            packed = self.values.read_bytes(int(sizes.sum(dtype=np.int64)))
            members |= {"bases": bases, "sizes": sizes, "ages": ages, "packed": packed}
        return {f"{name}_{self._field}": array for name, array in members.items()}


def _blocks(
    first: int,
    starts: NDArray[np.bool_],
    by_row: dict[str, Member],
    by_episode: dict[str, Member],
    fields: list[_Frames],
) -> Iterator[Block]:
    row_bytes = sum(map(len, by_row.values())) // max(len(starts), 1)
    most = _BLOCK_BYTES // (row_bytes + sum(field.frame_bytes for field in fields) or 1)
    while rows := min(most + 1, _BLOCK_ROWS, len(starts)):
        while rows > 1 and sum(f.bytes_of(starts[:rows]) for f in fields) > 2 * _BLOCK_BYTES:
            rows //= 2  # since they bring several frames each
        oldest = first + np.flatnonzero(starts[:rows])  # where format 1 takes episodes to begin
        block: Block = {"episode_first": oldest, "episode_step": np.zeros_like(oldest)}
        block |= {name: member.read(len(oldest)) for name, member in by_episode.items()}
        for name, member in by_row.items():
            block[name] = (member.read_bytes if name.startswith("column") else member.read)(rows)
        for field in fields:
            block |= field.read(rows, len(oldest))
        yield block
        first, starts = first + rows, starts[rows:]
