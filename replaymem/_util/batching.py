"""What every kind of batch can do."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

import numpy as np

from . import tensors
from .nested import map_arrays
from .pytrees import load_jax, load_torch, names_of

_Tensors = TypeVar("_Tensors")  # the same batch, as a type checker should see it after `torch()`
_Self = TypeVar("_Self", bound="Arrays[Any]")


def to_torch(device: Any) -> Callable[[Any], Any]:
    load_torch("batch.torch()")
    return functools.partial(tensors.to_torch, device=device)


def _nested_to_cpu(nested: Any) -> Any:
    if type(nested) is dict:
        return {key: _nested_to_cpu(part) for key, part in nested.items()}
    convert = to_torch("cpu")
    return map_arrays(lambda array: None if array is None else convert(array), nested)


# Every kind has several fields, so its getter gives a tuple.
_getter_of: Callable[[type], Callable[[Any], tuple[Any, ...]]] = functools.cache(
    lambda kind: operator.attrgetter(*names_of(kind))
)


def to_pinned() -> Callable[[Any], Any]:
    load_torch("batch.pin_memory()")
    return tensors.pin


def to_jax(device: Any) -> Callable[[Any], Any]:
    jax = load_jax("batch.jax()")
    chosen = jax.devices(device)[0] if isinstance(device, str) else device
    return functools.partial(tensors.to_jax, device=chosen)


def in_shape(batch: _Self, shape: tuple[int, ...]) -> _Self:
    """Batches that lie end to end, as one whose arrays lead with `shape`."""
    return batch if len(shape) == 1 else batch.map(lambda a: a.reshape(*shape, *a.shape[1:]))


def end_to_end(batch: _Self, shape: tuple[int, ...]) -> _Self:
    """The reverse of `in_shape`."""
    axes, rows = len(shape), math.prod(shape)
    return batch if axes == 1 else batch.map(lambda a: a.reshape((rows, *a.shape[axes:])))


def batch_sizes(shape: tuple[int, ...]) -> list[int]:
    """The size of each batch. If they have no rows, one empty batch stands for them all."""
    return [shape[-1]] * math.prod(shape[:-1]) if all(shape) else [0]


def all_of(kind: type, batches: Iterable[Any]) -> list[Any]:
    """The batches to concatenate, checked."""
    if isinstance(batches, kind) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a list of {kind.__name__}, got {type(batches).__name__}")
    if not (listed := list(batches)):
        raise ValueError("there must be at least one batch to concatenate")
    for batch in listed:
        if not isinstance(batch, kind):
            raise TypeError(f"batches must all be {kind.__name__}, got {type(batch).__name__}")
    return listed


def join_tuples(kind: Any, batches: Iterable[Any]) -> list[Any]:
    """The fields of named tuples, concatenated. Such a class can inherit no method."""
    return list(map(tensors.join, kind._fields, zip(*all_of(kind, batches), strict=True)))


@dataclasses.dataclass(slots=True, eq=False)
class Arrays(Generic[_Tensors]):
    """A dataclass of nested arrays, any of which may be None."""

    def _parts(self) -> tuple[Any, ...]:
        # Not by a cached getter, at which `torch.compile` warns.
        return tuple([getattr(self, name) for name in self.__dataclass_fields__])

    def as_dict(self) -> dict[str, Any]:
        """The fields by name. The arrays are not copied."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def map(self: _Self, fn: Callable[[Any], Any]) -> _Self:
        """A batch of the same kind, with ``fn(array)`` in place of each array."""
        return type(self)(*map_arrays(lambda a: None if a is None else fn(a), self._parts()))

    @classmethod
    def concatenate(cls: type[_Self], batches: Iterable[_Self]) -> _Self:
        """Join batches along their first axes. Each row keeps the weight that it had."""
        columns = zip(*(batch._parts() for batch in all_of(cls, batches)), strict=True)
        return cls(*map(tensors.join, names_of(cls), columns))

    def torch(self, device: Any = "cpu") -> _Tensors:
        """The same batch as PyTorch tensors on `device`. On the CPU they share its memory.

        Text stays in NumPy arrays of objects, here and in `pin_memory` and `jax`.
        """
        if type(device) is not str or device != "cpu":
            return cast(_Tensors, self.map(to_torch(device)))
        share = load_torch("batch.torch()").from_numpy  # twice as fast, where it will do
        parts = [
            share(part) if type(part) is np.ndarray else _nested_to_cpu(part)
            for part in _getter_of(type(self))(self)
        ]
        return type(self)(*parts)  # type: ignore[return-value]

    def pin_memory(self) -> _Tensors:
        """The same batch as PyTorch tensors in pinned memory, from which a GPU copies faster.

        A ``DataLoader(..., pin_memory=True)`` calls this. It needs an accelerator.
        """
        return cast(_Tensors, self.map(to_pinned()))

    def jax(self, device: Any = None) -> Any:
        """A copy of the batch as JAX arrays on `device`, or on JAX's default one.

        JAX narrows 64-bit values unless it is told not to. An id or another integer that would not
        fit raises `OverflowError`.
        """
        return self.map(to_jax(device))
