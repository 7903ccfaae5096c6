"""Several arrays in one block of pinned memory, so that one copy takes them all to a device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..._util.nested import leaves

_ALIGNMENT = 256

Form = tuple[tuple[int, ...], np.dtype[Any]]


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Parcel:
    """Plans where the arrays lie. Each use gets a block of its own, on both sides.

    PyTorch reuses a pinned block only once its copy has ended, so nothing here has to wait.
    Arrays of text lie outside it, and stay on the host.
    """

    def __init__(self, forms: Iterable[Form], device: Any) -> None:
        self._device, self._pins, self._bytes = device, device.type == "cuda", 0
        listed = list(forms)
        self._on_host: list[Any] = [None] * len(listed)
        self._texts = [n for n, (_, dtype) in enumerate(listed) if dtype.hasobject]
        for number in self._texts:
            self._on_host[number] = *listed[number], None
        self._cuts = []  # for each dtype, the pieces to cut the block into, and whose they are
        for dtype in dict.fromkeys(dtype for _, dtype in listed if not dtype.hasobject):
            sizes, owners = list[int](), []
            for number, (shape, own) in enumerate(listed):
                if own == dtype:
                    gap = self._bytes // dtype.itemsize - sum(sizes)
                    sizes += [gap] * (gap > 0) + [math.prod(shape)]
                    owners.append((number, len(sizes) - 1, None if len(shape) == 1 else shape))
                    self._on_host[number] = shape, dtype, self._bytes
                    self._bytes += -(-sizes[-1] * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            self._cuts.append((torch_dtype(dtype), sizes, owners))
        self._bytes = self._bytes or _ALIGNMENT
        for dtype, sizes, _ in self._cuts:
            if rest := self._bytes // dtype.itemsize - sum(sizes):
                sizes.append(rest)

    def open(self) -> tuple[Any, list[NDArray[Any]]]:
        """A new block, and its arrays to fill."""
        block = torch.empty(self._bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pins)
        memory = block.numpy()
        return block, [
            np.empty(shape, dtype) if at is None else np.ndarray(shape, dtype, memory, at)
            for shape, dtype, at in self._on_host
        ]

    def send(self, block: Any, arrays: list[NDArray[Any]]) -> list[Any]:
        """Takes what `open` gave."""
        sent = block.to(self._device, non_blocking=self._pins)
        tensors: list[Any] = [None] * len(self._on_host)
        for number in self._texts:
            tensors[number] = arrays[number]
        for dtype, sizes, owners in self._cuts:
            # Unlike a plain split's, these pieces are separate tensors to autograd.
            pieces = sent.view(dtype).unsafe_split_with_sizes(sizes)
            for number, piece, shape in owners:
                tensors[number] = pieces[piece] if shape is None else pieces[piece].view(shape)
        return tensors


def send_copies(arrays: list[NDArray[Any]], device: Any) -> list[Any]:
    parcel = Parcel([(array.shape, array.dtype) for array in arrays], device)
    block, places = parcel.open()
    for place, array in zip(places, arrays, strict=True):
        place[...] = array
    return parcel.send(block, places)


class Pattern:
    """A batch's structure, without its arrays."""

    def __init__(self, batch: Any) -> None:
        arrays = arrays_of(batch)
        self.forms: list[Form] = [(array.shape, array.dtype) for array in arrays]
        self._kind, self._build = type(batch), nester(tuple(batch.as_dict().values()))

    def holding(self, arrays: list[Any]) -> Any:
        return self._kind(*self._build(iter(arrays)))


def nester(nested: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that takes the next values for the leaves, of which None stays None."""
    if not isinstance(nested, dict | tuple):
        return (lambda _: None) if nested is None else next
    if isinstance(nested, tuple):
        parts = list(map(nester, nested))
        make = getattr(type(nested), "_make", tuple)
        return lambda values: make([part(values) for part in parts])
    items = [(key, nester(part)) for key, part in nested.items()]
    return lambda values: {key: part(values) for key, part in items}


def arrays_of(batch: Any) -> list[Any]:
    return [array for array in leaves(batch.as_dict()) if array is not None]
