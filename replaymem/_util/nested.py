"""Arrays that are nested in dicts and tuples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .optional import needs


def map_arrays(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    """Apply a function to each array in nested dicts and tuples, and to its like in `others`."""
    if not isinstance(nested, dict | tuple):
        return function(nested, *others)
    parts = {
        key: map_arrays(function, part, *[other[key] for other in others])
        for key, part in (nested.items() if isinstance(nested, dict) else enumerate(nested))
    }
    return parts if isinstance(nested, dict) else tuple(parts.values())


def pinned(nested: Any) -> Any:
    """Each array or tensor as a tensor in pinned memory. One on another device stays there."""
    with needs("batch.pin_memory()", "torch"):
        import torch

    def pin(array: Any) -> Any:
        tensor = torch.as_tensor(array, device=array.device if torch.is_tensor(array) else "cpu")
        return tensor.pin_memory() if tensor.device.type == "cpu" else tensor

    return map_arrays(pin, nested)
