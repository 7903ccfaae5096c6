"""Tells whoever keeps a copy of a ring's frames and columns what has changed in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.export import contents
from .._core.values.picking import pick
from .._options import description

_PART_BYTES = 32 << 20


class Store(NamedTuple):
    """The frames of an observation field by slot, or a column by position."""

    leaf: description.Description
    entry_bytes: int


class Patch(NamedTuple):
    """New bytes for some entries of one of the `stores`, none of which comes twice."""

    store: int
    entries: NDArray[Any]
    values: NDArray[np.uint8]


class Follower:
    """Every method needs the buffer to be paused. The `stores` of observations come first."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, layout, fields = buffer, buffer._engine.layout, buffer._engine.description
        if any(layout.packing.chunk_bytes):
            raise ValueError("its frames are compressed")
        if layout.mask_offset:
            raise ValueError("a ReplayMemory's arrays can be written to without its knowing")
        leaves = [leaf for name in layout.paths for _, leaf in description.leaves("", fields[name])]
        sizes = (column.frame_bytes for column in [*layout.obs_columns, *layout.row_columns])
        self.stores = list(map(Store, leaves, sizes))
        self.obs_count, self.summed = len(layout.obs_columns), layout.summed_columns
        self._offsets, self._paths = layout.packing.column_offsets, layout.paths
        self._first_extra = len(layout.paths["action"])
        self._part_rows = _PART_BYTES // layout.bytes_for(1, self._depths(2)) + 1
        self._head, self._rewrites = 0, 0

    def _depths(self, states: int) -> list[int]:
        return [states * store.leaf["frame_stack"] for store in self.stores[: self.obs_count]]

    def forget(self) -> None:
        """The copy has been lost."""
        self._head = 0

    def is_behind(self) -> bool:
        return contents.progress(self._buffer._engine)[1:] != (self._head, self._rewrites)

    def slots_used(self, field: int) -> int:
        return len(self._links(field))

    def picked(self, fields: Any) -> dict[str, Any]:
        """For each name, true or false, or that for each of its leaves."""
        return pick(fields, self._paths)

    def patches(self) -> Iterator[list[Patch]]:
        """In parts of a bounded size. They count as applied only once the last has been taken."""
        engine, capacity = self._buffer._engine, self._buffer.capacity
        tail, head, rewrites = contents.progress(engine)
        start = max(self._head, tail)
        if rewrites != self._rewrites and start > tail:
            log = contents.rewrite_log(engine)
            if 0 < rewrites - self._rewrites <= len(log):
                changed = np.unique(log[np.arange(self._rewrites, rewrites) % len(log)]) % capacity
            else:
                changed = np.arange(tail, start) % capacity
            for first in range(0, len(changed), self._part_rows):
                yield self._columns(changed[first : first + self._part_rows], self._first_extra)
        for first in range(start, head, self._part_rows):
            ids = np.arange(first, min(first + self._part_rows, head))
            positions, are_oldest = ids % capacity, self._buffer.locate(ids).before == 0
            frames = [self._frames(n, positions, are_oldest) for n in range(self.obs_count)]
            yield frames + self._columns(positions, 0)
        self._head, self._rewrites = head, rewrites

    def _columns(self, positions: NDArray[Any], first: int) -> list[Patch]:
        records, patches = contents.records(self._buffer._engine)[positions], []
        for store, offset in list(enumerate(self._offsets, self.obs_count))[first:]:
            values = records[:, offset : offset + self.stores[store].entry_bytes]
            patches.append(Patch(store, positions, values))
        return patches

    def _frames(self, field: int, positions: NDArray[Any], are_oldest: NDArray[Any]) -> Patch:
        """Any other row's state is the next state of the row before it, which has been sent."""
        states, next_states = self.slots(field, positions)
        is_shifted = (states[:, 1:] == next_states[:, :-1]).all(axis=1)
        parts = [states[are_oldest], next_states[~is_shifted, :-1], next_states[:, -1]]
        slots = np.concatenate(parts, axis=None)
        held = contents.pool_bytes(self._buffer._engine, f"frames_{field}")[1]
        size = self.stores[field].entry_bytes
        return Patch(field, slots, held.reshape(self.slots_used(field), size)[slots])

    def _links(self, field: int) -> NDArray[np.int32]:
        return contents.pool_bytes(self._buffer._engine, f"frames_{field}")[0].view(np.int32)

    def slots(self, field: int, positions: NDArray[Any]) -> NDArray[np.int32]:
        """The frames of the rows' states and next states, oldest first: (2, rows, depth)."""
        newest = contents.state_slots(self._buffer._engine, field)[positions].T
        listed = np.empty(
            (*newest.shape, depth := self.stores[field].leaf["frame_stack"]), np.int32
        )
        listed[..., -1] = newest
        for frame in range(depth - 1, 0, -1):
            listed[..., frame - 1] = self._links(field)[listed[..., frame]]
        return listed
