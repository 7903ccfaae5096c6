"""Checks what is passed to a `DeviceBuffer` by its form, since its values are out of reach."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._util.coerce import brief, to_count, to_indexes, to_real, to_stored
from .._util.nested import tuple_like
from ..fields import Field
from .columns import Column

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmgt])(i?))?b", re.IGNORECASE)


def to_device(device: Any) -> Any:
    """Which also says which card a name such as "cuda" means."""
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error


def to_tensor(name: str, column: Column, value: Any, leading: tuple[int, ...], device: Any) -> Any:
    """A tensor must be right as it is. Other values are converted as a host buffer's are."""
    shape = (*leading, *column.shape)
    if not torch.is_tensor(value):
        dtype = np.dtype(str(column.dtype).removeprefix("torch."))
        return torch.from_numpy(to_stored(name, value, shape, dtype)).to(device)
    return check_tensor(name, value, shape, (column.dtype, column.store), device).to(column.dtype)


def check_tensor(
    name: str, value: Any, shape: tuple[int, ...], dtypes: tuple[Any, ...], device: Any
) -> Any:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, and the buffer on {device}")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {shape}")
    if value.dtype not in dtypes:
        raise ValueError(f"{name} is {value.dtype}, expected {dtypes[0]}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got {value.layout}")
    return value.detach()


def to_integers(name: str, value: Any, device: Any) -> Any:
    """An int64 tensor of any shape."""
    if not torch.is_tensor(value):
        return torch.from_numpy(to_indexes(name, value)).to(device)
    return check_tensor(name, value, value.shape, (torch.int64, torch.int32), device).long()


def to_priorities(name: str, value: Any, shape: tuple[int, ...], device: Any) -> Any:
    """As float32, in which none that is above 0 has become 0."""
    if torch.is_tensor(value):
        floats = torch.float32, torch.float64, torch.float16, torch.bfloat16
        value = check_tensor(name, value, shape, floats, device)
    else:
        value = torch.from_numpy(to_stored(name, value, shape, np.dtype(np.float64)))
    least = torch.finfo(torch.float32).tiny
    narrow = value.float()
    return torch.where(narrow.abs() < least, value.sign().float() * least, narrow).to(device)


def to_rate(name: str, value: Any, most: float, device: Any) -> Any:
    """A number, or a tensor of one, which can change between the replays of a graph."""
    if torch.is_tensor(value):
        return check_tensor(name, value, (), (torch.float32, torch.float64), device)
    return to_real(name, value, most)


def to_bytes(memory: Any) -> int:
    if not isinstance(memory, str):
        return to_count("memory", memory, 1)
    if not (match := _SIZE.fullmatch(memory.strip())):
        raise ValueError(f"memory must be a size such as '12GB' or '500 MiB', got {brief(memory)}")
    number, unit, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit.lower()])


def fields_like(name: str, value: Any, counts: set[int], store: Any = None) -> Any:
    """Those of tensors that have a row for each environment. Their lengths go into `counts`."""
    if isinstance(value, Mapping):
        parts = dict(value).items()  # by its keys: a TensorDict iterates over its rows
        return {key: fields_like(f"{name}[{key!r}]", part, counts, store) for key, part in parts}
    if isinstance(value, tuple):
        listed = (fields_like(f"{name}[{n}]", part, counts, store) for n, part in enumerate(value))
        return tuple_like(value, listed)
    if not (torch.is_tensor(value) and value.ndim):
        raise TypeError(
            f"{name} must be a tensor with a row for each environment, got {brief(value)}"
        )
    counts.add(len(value))
    if value.dtype == torch.bfloat16:
        return Field(value.shape[1:], "float32", "bfloat16")
    narrows = store is not None and value.is_floating_point() and value.dtype.itemsize > 2
    dtype = str(value.dtype).removeprefix("torch.")
    return Field(value.shape[1:], dtype, str(store).removeprefix("torch.") if narrows else None)
