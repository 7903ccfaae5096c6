"""Arrays that are nested in dicts and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

_CONTAINERS = dict, tuple


def map_arrays(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    """Apply a function to each array in nested dicts and tuples, and to its like in `others`."""
    if not isinstance(nested, _CONTAINERS):
        return function(nested, *others)
    parts = {
        key: map_arrays(function, part, *[other[key] for other in others])
        for key, part in (nested.items() if isinstance(nested, dict) else enumerate(nested))
    }
    return parts if isinstance(nested, dict) else tuple_like(nested, parts.values())


def tuple_like(model: Any, parts: Iterable[Any]) -> Any:
    """A named tuple if `model` is one."""
    return model._make(parts) if hasattr(model, "_fields") else tuple(parts)


def unnamed(nested: Any) -> Any:
    """With plain tuples in place of named ones."""
    if isinstance(nested, dict):
        return {key: unnamed(part) for key, part in nested.items()}
    return tuple(map(unnamed, nested)) if isinstance(nested, tuple) else nested


def leaves(nested: Any) -> list[Any]:
    """The arrays, in the order that `map_arrays` meets them."""
    found: list[Any] = []
    map_arrays(found.append, nested)
    return found
