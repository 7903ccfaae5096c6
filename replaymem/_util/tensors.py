"""Turns single arrays into those of PyTorch and JAX, and joins arrays of any of the three."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .nested import tuple_like


def is_text(array: Any) -> bool:
    """No tensor can hold text, so each conversion leaves such an array as it is."""
    return type(array) is np.ndarray and array.dtype.hasobject


def padding_of(array: Any) -> Any:
    """What stands for nothing in it."""
    return "" if is_text(array) else 0


def to_torch(array: Any, device: Any) -> Any:
    return array if is_text(array) else sys.modules["torch"].as_tensor(array, device=device)


def pin(array: Any) -> Any:
    """As a tensor in pinned memory. One on another device stays there."""
    if is_text(array):
        return array
    torch = sys.modules["torch"]
    tensor = torch.as_tensor(array, device=array.device if torch.is_tensor(array) else "cpu")
    return tensor.pin_memory() if tensor.device.type == "cpu" else tensor


def to_host(array: Any) -> Any:
    """As a NumPy array, if it is a tensor."""
    return array.numpy(force=True) if _library_of(array) == "torch" else array


def place(array: Any, device: Any) -> Any:
    """As a tensor on a buffer's device, if it has one."""
    return array if device is None else to_torch(array, device)


def to_jax(array: Any, device: Any) -> Any:
    """From a copy, since JAX may keep the memory and a caller may refill it."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.Array):
        return jax.device_put(array, device)
    if is_text(array := np.asarray(array)):
        return array.copy()
    check_fits_jax("the batch", array)
    placed = jax.device_put(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)), device)
    if isinstance(placed, jax.core.Tracer):
        raise RuntimeError(
            "batch.jax() was called inside jit or scan, which would keep this one batch for ever. "
            "Draw outside, and pass it in: jitted_update(params, buffer.sample(256).jax())"
        )
    return placed


def check_fits_jax(name: str, array: Any) -> None:
    """Refuse integers that JAX would wrap as it narrows them."""
    if _library_of(array) == "torch" and array.dtype == sys.modules["torch"].int64:
        array = array.numpy(force=True)
    if not (isinstance(array, np.ndarray | np.generic) and array.dtype in (np.int64, np.uint64)):
        return
    limits = np.iinfo(sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype))
    for extreme in (int(array.min(initial=0)), int(array.max(initial=0))):
        if not limits.min <= extreme <= limits.max:
            raise OverflowError(
                f"{name} holds {extreme}, which JAX would wrap to {limits.dtype}. Call "
                "jax.config.update('jax_enable_x64', True), or keep such values out of JAX, as "
                "with dataclasses.replace(batch, ids=None)"
            )


def join(name: str, parts: Sequence[Any]) -> Any:
    """Concatenate arrays that are nested alike along their first axes."""
    if len(forms := set(map(_form, parts))) > 1:
        some, others = sorted(forms)[:2]
        raise ValueError(f"cannot concatenate {name}: some are {some}, and some {others}")
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: join(f"{name}[{key!r}]", [part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        columns = enumerate(zip(*parts, strict=True))
        return tuple_like(first, (join(f"{name}[{index}]", column) for index, column in columns))
    if first.ndim == 0:
        raise ValueError(f"cannot concatenate {name}, which has no axis")
    joined = sys.modules[_library_of(first)].concatenate(list(parts))
    for part in parts if isinstance(joined, np.ndarray) else ():
        if getattr(part.dtype, "metadata", None) and part.dtype == joined.dtype:
            return joined.view(part.dtype)  # NumPy drops the mark of relabelled rewards
    return joined


def lengthen(array: Any, more: int) -> Any:
    """With so many more zeros along its second axis, if it has one."""
    if array.ndim < 2 or not more:
        return array
    library, shape = _library_of(array), (len(array), more, *array.shape[2:])
    if library == "torch":
        zeros = array.new_zeros(shape)
    else:
        zeros = np.full(shape, padding_of(array), array.dtype)
    return sys.modules[library].concatenate([array, zeros], axis=1)


def _library_of(array: Any) -> str:
    if "torch" in sys.modules and sys.modules["torch"].is_tensor(array):
        return "torch"
    return "jax.numpy" if type(array).__module__.startswith("jax") else "numpy"


def _form(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, dict):
        return f"dicts of {sorted(map(repr, value))}"
    if isinstance(value, tuple):
        return f"tuples of {len(value)}"
    rows = f"rows of shape {tuple(value.shape[1:])}" if value.ndim else "single numbers"
    return f"{_library_of(value)} {rows}"
