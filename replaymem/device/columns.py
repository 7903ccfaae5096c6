"""One field's frames or values on a device, and how they turn into the field's own form."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._options import description
from ..fields import Field

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_UNINDEXABLE = ("uint16", "uint32", "uint64", "complex64", "complex128")


class Column:
    """`entries` has a flat row for each frame. A field that is no stack is one frame."""

    def __init__(self, leaf: description.Description) -> None:
        self.shape, self.depth = tuple(leaf["shape"]), leaf["frame_stack"]
        self.dtype, self.store = getattr(torch, leaf["dtype"]), getattr(torch, leaf["store"])
        self._frame, self._terms = description.frame_shape(leaf), leaf.get("terms")
        self._on_last_axis = leaf["stack_axis"] != 0
        self._kept = _WORDS[self.store.itemsize] if leaf["store"] in _UNINDEXABLE else self.store
        self.entry_bytes = self.store.itemsize * math.prod(self._frame)
        self._width = self.entry_bytes // self._kept.itemsize
        self.entries: Any = ()
        self.reel = 0  # in a `DeviceBuffer`, the number of the rings that its frames move with

    def allocate(self, count: int, device: Any) -> None:
        with torch.inference_mode(False):  # or they could be written only in that mode
            self.entries = torch.empty((count, self._width), dtype=self._kept, device=device)

    def from_bytes(self, data: Any) -> Any:
        """The entries in a flat tensor of uint8, which has some."""
        return data.view(self._kept).view(-1, self._width)

    def narrow(self, values: Any) -> tuple[Any, Any]:
        """Values as they are stored, and for each whether that lost it. None if none can be."""
        if values.dtype == self.store:
            return values, None
        stored = values.to(self.store)
        if self.store.is_floating_point and values.is_floating_point():
            # Not from `stored`, since a compiler may skip a rounding whose result is not kept.
            lost = (values.abs() >= _overflows_from(self.store)) & values.isfinite()
        else:
            lost = stored.to(values.dtype) != values
        return stored, lost.reshape(len(values), math.prod(self.shape)).any(1)

    def split(self, stored: Any) -> Any:
        """The entries of stored values, with the shape (values, depth, width)."""
        count, depth = len(stored), self.depth
        if self._terms:
            terms = stored.split([depth * size for size in self._terms], 1)
            stored = concatenate([term.reshape(count, depth, -1) for term in terms], 2)
        elif self._on_last_axis:
            stored = stored.reshape(count, *self._frame[:-1], depth, self._frame[-1]).movedim(-2, 1)
        frames = stored.reshape(count, depth, math.prod(self._frame))
        return frames if self._kept == self.store else frames.contiguous().view(self._kept)

    def read(self, index: Any) -> Any:
        return self.entries.index_select(0, index.flatten()).view(*index.shape, self._width)

    def gather(self, index: Any) -> Any:
        """Whole values. The last axis of `index` numbers each one's entries, oldest first."""
        leading, frames = index.shape[:-1], self.read(index)
        if not frames.numel():
            return frames.new_empty((*leading, *self.shape), dtype=self.dtype)
        if self._kept != self.store:
            frames = frames.view(self.store)
        if self._terms:
            frames = concatenate([term.flatten(-2) for term in frames.split(self._terms, -1)], -1)
        elif self._on_last_axis:
            frames = frames.view(-1, self.depth, *self._frame).movedim(1, -2).contiguous()
        return frames.view((*leading, *self.shape)).to(self.dtype)


NUMBER, FLAG = (Column(description.describe("", Field((), kind))) for kind in ["float32", "bool"])


def differ(some: Any, others: Any) -> Any:
    """For each value, whether its entries differ in any bit."""
    if some.is_floating_point():
        some, others = (entries.view(_WORDS[some.dtype.itemsize]) for entries in (some, others))
    # Compiled for a CPU, a sum of floats is several times as fast as `any`.
    return (some != others).flatten(1).sum(1, dtype=torch.float32) > 0


def concatenate(parts: list[Any], axis: int) -> Any:
    """As integers, since under autocast `cat` widens or refuses some narrow floats."""
    if (dtype := parts[0].dtype) in (torch.float16, torch.bfloat16):
        return torch.cat([part.view(torch.int16) for part in parts], axis).view(dtype)
    return torch.cat(parts, axis)


def _overflows_from(dtype: Any) -> float:
    """Halfway from the largest number to the next power of two, which is rounded up."""
    limits = torch.finfo(dtype)
    return float(limits.max * (2 - limits.eps / 2) / (2 - limits.eps))
