"""A copy of a buffer's frames and columns on a device. Its texts are left out."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._options import description
from ..._options.description import is_text
from ...blocks import Block, Export, Exporting, Mark
from ...device.columns import Column
from .parcels import send_copies

ADVICE = "use resident=False, which sends each batch from the host"
_SPARE_SLOTS = 1 / 128  # each episode has one state more than it has rows


class Mirror:
    """The buffer must be paused from `catch_up` until the rows to gather have been looked up."""

    def __init__(self, buffer: Exporting, device: Any) -> None:
        self._buffer, self._device, self._mark = buffer, device, Mark()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        try:
            buffer._export(self._plan, Mark())
        except ValueError as error:
            raise ValueError(f"this buffer cannot be resident, since {error}; {ADVICE}") from None
        self._is_allocated = False

    def _plan(self, export: Export) -> None:
        for name in description.jpeg_leaves(export.spec["fields"]["obs"]):
            raise ValueError(f"{name} is stored as JPEG")
        if any(name.startswith("packed") for name in export.lengths):
            raise ValueError("its frames are compressed")
        self._capacity, self._envs = export.spec["capacity"], export.spec["num_envs"]
        obs, actions, extras = (
            [leaf for _, leaf in description.leaves(name, export.spec["fields"][name])]
            for name in ["obs", "action", "extras"]
        )
        numbers = {n: leaf for n, leaf in enumerate(actions + extras) if not is_text(leaf)}
        self.frames, self.columns = list(map(Column, obs)), list(map(Column, numbers.values()))
        self._members = [f"column_{n}" for n in numbers]
        # On the host, for each field and position: the slots of the row's state and next state.
        self._states = [np.empty((self._capacity, 2, f.depth), np.int32) for f in self.frames]

    @property
    def nbytes(self) -> int:
        return sum(len(copy.entries) * copy.entry_bytes for copy in self.frames + self.columns)

    def positions(self, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        return np.asarray(ids.ravel() % self._capacity, np.int32)

    def slots(self, positions: NDArray[np.int32], of_next: bool) -> list[NDArray[np.int32]]:
        """For each field, those of the frames of the rows' states or next states."""
        return [states[positions, int(of_next)] for states in self._states]

    def catch_up(self) -> None:
        self._move_to_current_stream()
        while not self._buffer._export(self._take_in, self._mark, with_slots=True):
            pass

    def _move_to_current_stream(self) -> None:
        """Work on this stream must follow what was done to the mirror on the last one."""
        if self._stream is None or (now := torch.cuda.current_stream(self._device)) == self._stream:
            return
        now.wait_stream(self._stream)
        self._stream = now
        for copy in self.frames + self.columns if self._is_allocated else []:
            copy.entries.record_stream(now)

    def _take_in(self, export: Export) -> bool:
        """False if it had to make room, and so needs everything again."""
        used = [export.lengths[f"slots_{field}"] for field in range(len(self.frames))]
        held = [len(copy.entries) for copy in self.frames]
        if not self._is_allocated or any(map(int.__gt__, used, held)):
            self._allocate(used, export.counters["head"] - export.counters["tail"])
            return False
        for block in export.changed("extras"):
            self._write(block, self.positions(block["ids"]))
        first = export.first
        for block in export.added:
            positions = self.positions(np.arange(first, first := first + len(block["next"])))
            for field, states in enumerate(self._states):
                states[positions] = block[f"states_{field}"].reshape(-1, *states.shape[1:])
            self._write(block, positions)
        self._mark = export.mark
        return True

    def _allocate(self, used: list[int], rows: int) -> None:
        """The old copies go first, since both might not fit."""
        copies, grows = self.frames + self.columns, self._is_allocated
        self._is_allocated, self._mark = False, Mark()
        for copy in copies:
            copy.entries = ()
        counts = [self._capacity] * len(copies)
        for field, slots in enumerate(used):
            full = self._capacity + self.frames[field].depth * (self._envs + 1)
            if slots > full:  # the episodes are short, so go by the rows so far
                most = 2 * (self._capacity + 1) * self.frames[field].depth
                full = max(min(slots * self._capacity // max(rows, 1), most), slots)
            counts[field] = int(full * (1 + _SPARE_SLOTS * (8 if grows else 1)))
        try:
            for copy, count in zip(copies, counts, strict=True):
                copy.allocate(count, self._device)
        except RuntimeError as error:
            for copy in copies:
                copy.entries = ()
            size = sum(n * copy.entry_bytes for n, copy in zip(counts, copies, strict=True))
            raise MemoryError(
                f"a mirror of {size / 1e9:,.2f} GB does not fit on {self._device}; {ADVICE}"
            ) from error
        self._is_allocated = True

    def _write(self, block: Block, positions: NDArray[np.int32]) -> None:
        named = [(*each, positions) for each in zip(self._members, self.columns, strict=True)]
        for n, copy in enumerate(self.frames if "next" in block else []):
            named.append((f"frames_{n}", copy, block[f"slots_{n}"]))
        copies, arrays = [], list[Any]()
        for name, copy, entries in named:
            if name in block and len(block[name]):
                copies.append(copy)
                arrays += entries.astype(np.int64), block[name].view(np.uint8)
        sent = iter(send_copies(arrays, self._device))
        for copy in copies:
            copy.entries.index_copy_(0, next(sent), copy.from_bytes(next(sent)))
