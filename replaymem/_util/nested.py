"""Arrays that are nested in dicts and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .coerce import brief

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


def paths_of(nested: Any) -> list[tuple[Any, ...]]:
    """The keys that lead to each array, in the order of `leaves`."""
    if not isinstance(nested, _CONTAINERS):
        return [()]
    parts = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return [(key, *path) for key, part in parts for path in paths_of(part)]


def match_fields(
    name: str, fields: Any, value: Any, convert: Callable[..., Any], partly: bool = False
) -> Any:
    """``convert(name, field, array)`` for each array of a value that must be nested as `fields`.

    With `partly`, its dicts may lack keys, and its tuples may hold None.
    """
    if not isinstance(fields, _CONTAINERS):
        return convert(name, fields, value)
    if isinstance(fields, dict) and isinstance(value, Mapping):
        keys = list(value.keys())  # a TensorDict iterates over its rows
        if unknown := [key for key in keys if key not in fields]:
            known = brief(list(fields))
            raise ValueError(f"{name} has the unknown key {brief(unknown[0])}; expected {known}")
        if not partly and (lacking := [key for key in fields if key not in keys]):
            raise ValueError(f"{name} lacks the key {lacking[0]!r}")
        return {
            key: match_fields(f"{name}[{key!r}]", part, value[key], convert, partly)
            for key, part in fields.items()
            if key in keys
        }
    if isinstance(fields, tuple) and isinstance(value, tuple | list) and len(value) == len(fields):
        parts = [
            None
            if partly and part is None
            else match_fields(f"{name}[{index}]", fields[index], part, convert, partly)
            for index, part in enumerate(value)
        ]
        return tuple_like(fields, parts)
    form = f"a tuple of {len(fields)}" if isinstance(fields, tuple) else "a dict"
    raise ValueError(f"{name} must be {form}, got {brief(value)}")
