"""What it takes for PyTorch's compiler to make good code of a buffer's calls."""

from __future__ import annotations

from typing import Any

import torch

from .._util.nested import leaves

# Not `is_compiling`, which is also true in other threads while one compiles.
is_traced = torch.compiler.is_dynamo_compiling


def keep_in_place(*tensors: Any) -> None:
    """Or the modes that use CUDA graphs would skip the graph, or copy these at every call."""
    from torch._dynamo import mark_static_address  # it has no other name, and is slow to import

    for tensor in tensors:
        mark_static_address(tensor)


def settled(*indexes: Any) -> list[Any]:
    """The same tensors, which are then worked out once and not for every value that they move."""
    if not (indexes and is_traced()):
        return list(indexes)
    flat = torch.cat([index.flatten() for index in indexes]).split([of.numel() for of in indexes])
    return [part.view(index.shape) for part, index in zip(flat, indexes, strict=True)]


def once_written(tensors: list[Any], index: Any) -> Any:
    """The same index. A write by it cannot be moved before the last writes to those tensors."""
    kinds: dict[Any, Any] = {}  # since the compiler warns of a loop that reads both narrow floats
    for tensor in tensors if is_traced() else []:
        if tensor.numel():
            is_brain = tensor.dtype == torch.bfloat16
            kinds[is_brain] = (tensor[(0,) * tensor.ndim] != 0) | kinds.get(is_brain, False)
    marks = list(kinds.values())
    for mark in settled(*marks) if len(marks) > 1 else marks:
        index = index + (mark & ~mark)
    return index


class Fence:
    """Makes a write depend on the reads before it.

    Otherwise the compiler may move a read after the write, and copy the whole array for it to read.
    """

    def __init__(self, device: Any) -> None:
        self.flag = torch.zeros((), dtype=torch.bool, device=device)

    def after(self, read: Any) -> None:
        """`read` is nested tensors, of which any may be None."""
        if is_traced():
            tensors = [of for of in leaves(read) if of is not None and of.numel()]
            marks = [tensor[(0,) * tensor.ndim] != 0 for tensor in tensors]
            self.flag.copy_(torch.stack([self.flag, *marks]).any())

    def before(self, flags: Any) -> Any:
        """The same flags, on which the writes must then depend."""
        return flags & (self.flag | ~self.flag) if is_traced() else flags
