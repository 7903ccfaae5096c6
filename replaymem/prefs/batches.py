"""Stacks stored segments into arrays for a Bradley-Terry loss."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import empty, take
from .._util import tensors
from .._util.batching import Arrays, all_of
from .._util.coerce import to_numbers
from .._util.nested import leaves, map_arrays
from .._util.pytrees import pytree
from .segments import Segment
from .values import unpack_anything

if TYPE_CHECKING:
    from ._tensor_batches import TensorPrefBatch  # noqa: F401


@pytree
@dataclasses.dataclass(slots=True, eq=False)
class PrefBatch(Arrays["TensorPrefBatch"]):
    """B preferences between segments of up to T steps.

    Attributes
    ----------
    left, right : shape (B, T, ...), or dicts of such arrays
        Shorter segments are padded with zeros.
    label : float32, shape (B,)
        The probability that left is better.
    left_mask, right_mask : bool, shape (B, T)
        False where a step is padding.
    """

    left: NDArray[Any] | Any
    """The first segment of each pair: an array, or a dict of them."""
    right: NDArray[Any] | Any
    """The second segment of each pair, nested as `left` is."""
    label: NDArray[np.float32]
    """The probability that left is better."""
    left_mask: NDArray[np.bool_]
    """False where a step of `left` is padding."""
    right_mask: NDArray[np.bool_]
    """False where a step of `right` is padding."""

    @classmethod
    def concatenate(cls, batches: Iterable[PrefBatch]) -> PrefBatch:
        """Join batches along their first axes, and pad their segments to the longest."""
        listed = all_of(cls, batches)
        steps = max(batch.left_mask.shape[1] for batch in listed)
        padded = [
            batch.map(functools.partial(tensors.lengthen, more=steps - batch.left_mask.shape[1]))
            for batch in listed
        ]
        return super(PrefBatch, cls).concatenate(padded)


def stack_preferences(
    prefs: Sequence[tuple[int, int, Any]], blobs: Mapping[int, bytes]
) -> PrefBatch:
    """Each distinct segment is decompressed once, however often it appears."""
    labels = np.array([as_label(pref) for _, _, pref in prefs], np.float32)
    keys, places = np.unique([pref[:2] for pref in prefs], return_inverse=True)
    segments = [_as_arrays(unpack_anything(blobs[key], stacked=True)) for key in keys.tolist()]
    lengths = np.array(list(map(_steps, segments)))
    masks = np.arange(lengths.max()) < lengths[:, None]
    stacked = _stack("a segment", segments)
    sides = places.reshape(-1, 2).T
    left, right = (map_arrays(functools.partial(_take, index=side), stacked) for side in sides)
    return PrefBatch(left, right, labels, masks[sides[0]], masks[sides[1]])


def _take(array: NDArray[Any], index: NDArray[Any]) -> Any:
    return array[index] if tensors.is_text(array) else take(array, index)


def as_label(pref: Any) -> float:
    """The probability that the first segment is better."""
    weights = to_numbers("a preference", pref).astype(np.float64)
    if weights.shape == () and 0 <= weights <= 1:
        return float(weights)
    if weights.shape == (2,) and weights.min() >= 0 and 0 < weights.sum() < np.inf:
        return float(weights[0] / weights.sum())
    raise ValueError(
        f"the preference {reprlib.repr(pref)} is neither a pair of weights such as (1.0, 0.0) "
        "nor a probability"
    )


def _as_arrays(segment: Any, name: str = "a segment", field: bool = False) -> Any:
    """Nested dicts and tuples of arrays, each with time as its first axis or with no axis."""
    if isinstance(segment, Segment):
        segment = segment.frames
    if isinstance(segment, list | tuple) and not (field and isinstance(segment, tuple)):
        segment = _by_field(segment)
    if isinstance(segment, Mapping):
        return {key: _as_arrays(part, f"{name}[{key!r}]", True) for key, part in segment.items()}
    if isinstance(segment, tuple):
        return tuple(_as_arrays(part, name, True) for part in segment)
    if field and isinstance(segment, list) and {*map(type, segment)} == {str}:
        return np.array(segment, object)
    array = to_numbers(name, segment)
    if array.ndim == 0 and not field:
        raise ValueError(f"{name} must have an axis of steps, got {reprlib.repr(segment)}")
    return array


def _by_field(frames: Sequence[Any]) -> Any:
    """Steps that are dicts, or tuples that hold arrays, as one list for each of their fields."""
    first = frames[0] if frames else None
    if isinstance(first, Mapping):
        _check_alike("a frame", frames)
        return {key: [frame[key] for frame in frames] for key in first}
    if isinstance(first, tuple) and not all(map(np.isscalar, first)):
        _check_alike("a frame", frames)
        return tuple(map(list, zip(*frames, strict=True)))
    return list(frames)


def _steps(segment: Any) -> int:
    """A clip has one more observation than it has steps, so its shortest array counts."""
    return min((len(array) for array in leaves(segment) if array.ndim), default=0)


def _form(value: Any) -> Any:
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(repr, value))}"
    if isinstance(value, np.ndarray):
        return f"steps of shape {value.shape[1:]}" if value.ndim else "single numbers"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else type(value).__name__


def _check_alike(name: str, values: Sequence[Any]) -> None:
    if len(forms := set(map(_form, values))) > 1:
        raise ValueError(f"cannot stack {name}: some are {' and some '.join(sorted(forms)[:2])}")


def _stack(name: str, values: Sequence[Any]) -> Any:
    _check_alike(name, values)
    if isinstance(values[0], dict):
        return {key: _stack(f"{name}[{key!r}]", [v[key] for v in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(_stack(name, parts) for parts in zip(*values, strict=True))
    if values[0].ndim == 0:
        return np.array(values)
    shape = (len(values), max(map(len, values)), *values[0].shape[1:])
    dtype = np.result_type(*{value.dtype for value in values})
    stacked = np.empty(shape, dtype) if dtype.hasobject else empty(shape, dtype)
    for row, value in zip(stacked, values, strict=True):
        row[: len(value)], row[len(value) :] = value, tensors.padding_of(stacked)
    return stacked
