"""A copy of a buffer's frames and columns on a device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..._buffer.changes import Follower, Patch, Store
from ..._options import description
from ...buffer import ReplayBuffer
from .parcels import send_copies, torch_dtype

ADVICE = "use resident=False, which sends each batch from the host"
_SPARE_SLOTS = 1 / 128  # each episode has one state more than it has rows


class _Copy:
    """One store. It is written as the widest integers that fit, which any dtype can be."""

    def __init__(self, store: Store) -> None:
        self.word = np.dtype(next(f"i{n}" for n in (8, 4, 2, 1) if store.entry_bytes % n == 0))
        self.width, leaf = store.entry_bytes // self.word.itemsize, store.leaf
        self.shape, self.depth = tuple(leaf["shape"]), leaf["frame_stack"]
        self._stored, self._dtype = (torch_dtype(np.dtype(leaf[key])) for key in ["store", "dtype"])
        self._frame, self._on_last_axis = description.frame_shape(leaf), leaf["stack_axis"] != 0
        # Narrow values move faster as words, and PyTorch cannot index some of the others.
        self._as_is = self.depth == 1 and leaf["store"] in ("float32", "float64", "int32", "int64")
        self.hold(())

    def hold(self, entries: Any) -> None:
        self.entries = self._source = entries
        if self._as_is and self.width and len(entries):
            self._source = entries.view(self._stored).view(len(entries), *self._frame)

    def gather(self, index: Any) -> Any:
        """`index` has `depth` entries for each value."""
        if not (self.width and (count := index.shape[0] // self.depth)):
            return index.new_empty((index.shape[0] // self.depth, *self.shape), dtype=self._dtype)
        values = self._source.index_select(0, index)
        if not self._as_is:
            values = values.view(self._stored)
            if self._on_last_axis:
                values = values.view(-1, self.depth, *self._frame).movedim(1, -2).contiguous()
            values = values.view(count, *self.shape)
        return values if self._stored is self._dtype else values.to(self._dtype)


class Mirror:
    """The buffer must be paused from `catch_up` until the rows to gather have been listed."""

    def __init__(self, buffer: ReplayBuffer, device: Any) -> None:
        try:
            self.follower = Follower(buffer)
        except ValueError as error:
            raise ValueError(f"this buffer cannot be resident, since {error}; {ADVICE}") from None
        self._buffer, self._device = buffer, device
        self._copies = list(map(_Copy, self.follower.stores))
        self.frames = self._copies[: self.follower.obs_count]
        self.columns = self._copies[self.follower.obs_count :]
        self._is_allocated = False
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def move_to_current_stream(self) -> None:
        """Work on this stream must follow what was done to the mirror on the last one."""
        if self._stream is None or (now := torch.cuda.current_stream(self._device)) == self._stream:
            return
        now.wait_stream(self._stream)
        self._stream = now
        for copy in self._copies if self._is_allocated else []:
            copy.entries.record_stream(now)

    @property
    def nbytes(self) -> int:
        return sum(len(copy.entries) * copy.width * copy.word.itemsize for copy in self._copies)

    def catch_up(self) -> None:
        if self._is_allocated and not self.follower.is_behind():
            return
        used = list(map(self.follower.slots_used, range(len(self.frames))))
        if not self._is_allocated or any(
            map(int.__gt__, used, (len(f.entries) for f in self.frames))
        ):
            self._allocate(used)
        for patches in self.follower.patches():
            self._apply([patch for patch in patches if patch.values.size])

    def _allocate(self, used: list[int]) -> None:
        """The old copies go first, since both might not fit. Everything is then sent again."""
        buffer, grows = self._buffer, self._is_allocated
        self._is_allocated = False
        self.follower.forget()
        for copy in self._copies:
            copy.hold(())
        counts = [buffer.capacity] * len(self._copies)
        for field, slots in enumerate(used):
            full = buffer.capacity + self.frames[field].depth * (buffer.num_envs + 1)
            if slots > full:  # the episodes are short, so go by the rows so far
                most = 2 * (buffer.capacity + 1) * self.frames[field].depth
                full = max(min(slots * buffer.capacity // max(len(buffer), 1), most), slots)
            counts[field] = int(full * (1 + _SPARE_SLOTS * (8 if grows else 1)))
        try:
            with torch.inference_mode(False):  # or they could be written only in that mode
                made = [
                    torch.empty(
                        (count, copy.width), dtype=torch_dtype(copy.word), device=self._device
                    )
                    for count, copy in zip(counts, self._copies, strict=True)
                ]
        except RuntimeError as error:
            size = sum(n * s.entry_bytes for n, s in zip(counts, self.follower.stores, strict=True))
            raise MemoryError(
                f"a mirror of {size / 1e9:,.2f} GB does not fit on {self._device}; {ADVICE}"
            ) from error
        for copy, entries in zip(self._copies, made, strict=True):
            copy.hold(entries)
        self._is_allocated = True

    def _apply(self, patches: list[Patch]) -> None:
        arrays: list[Any] = []
        for store, entries, values in patches:
            words = np.ascontiguousarray(values).view(self._copies[store].word)
            arrays += entries.astype(np.int64, copy=False), words
        sent = iter(send_copies(arrays, self._device))
        for patch in patches:
            self._copies[patch.store].entries.index_copy_(0, next(sent), next(sent))
