"""Imports PyTorch or JAX, and teaches it to take our batches apart and put them together."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from .interrupts import holding
from .nested import map_arrays
from .optional import needs
from .tensors import check_fits_jax

_Kind = TypeVar("_Kind", bound=type)
_IDS = ("ids", "episode")

_kinds: list[type] = []
_taught: set[tuple[str, type]] = set()
_teaching = threading.Lock()


def pytree(kind: _Kind) -> _Kind:
    """Marks a dataclass of arrays. All are marked as the package is imported."""
    _kinds.append(kind)
    return kind


def names_of(kind: Any) -> tuple[str, ...]:
    return tuple(kind.__dataclass_fields__)


def _teach(library: str, register: Callable[[type], None]) -> None:
    with holding(_teaching):
        for kind in _kinds:
            if (library, kind) not in _taught:
                _taught.add((library, kind))
                register(kind)


def _hide_gaps(nested: Any) -> Any:
    """A part of a tuple that was left out is None. An empty list has no leaves."""
    return map_arrays(lambda leaf: [] if leaf is None else leaf, nested)


def _show_gaps(nested: Any) -> Any:
    return map_arrays(lambda leaf: None if type(leaf) is list and not leaf else leaf, nested)


@functools.cache
def load_torch(purpose: str) -> Any:
    with needs(purpose, "torch"):
        import torch
        from torch.utils import _pytree  # PyTorch's own documents name no other way

    def present(batch: Any) -> list[str]:
        """PyTorch would take None for a leaf."""
        return [name for name in names_of(type(batch)) if getattr(batch, name) is not None]

    def flatten(batch: Any) -> tuple[list[Any], list[str]]:
        names = present(batch)
        return [_hide_gaps(getattr(batch, name)) for name in names], names

    def flatten_with_keys(batch: Any) -> tuple[list[Any], list[str]]:
        parts, names = flatten(batch)
        return list(zip(map(_pytree.GetAttrKey, names), parts, strict=True)), names

    def register(kind: type) -> None:
        def unflatten(parts: Any, names: list[str]) -> Any:
            parts = map(_show_gaps, parts)
            return kind(**dict.fromkeys(names_of(kind)) | dict(zip(names, parts, strict=True)))

        _pytree.register_pytree_node(
            kind,
            flatten,
            unflatten,
            serialized_type_name=f"{kind.__module__}.{kind.__name__}",
            flatten_with_keys_fn=flatten_with_keys,
        )

    _teach("torch", register)
    return torch


@functools.cache
def load_jax(purpose: str) -> Any:
    with needs(purpose, "jax"):
        import jax

    def flatten(batch: Any) -> tuple[list[Any], None]:
        """A batch of NumPy arrays that is passed to a JAX function meets no other check."""
        parts = {name: getattr(batch, name) for name in names_of(type(batch))}
        for name in _IDS:
            check_fits_jax(name, parts.get(name))
        if type(parts.get("masks")) is dict:  # whose names and paths JAX would fail to sort
            parts["masks"] = OrderedDict(parts["masks"])
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], None

    def register(kind: type) -> None:
        jax.tree_util.register_pytree_with_keys(kind, flatten, lambda _, parts: kind(*parts))

    _teach("jax", register)
    return jax
