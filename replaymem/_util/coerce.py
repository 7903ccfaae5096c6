"""The slow path for inputs: anything that is not already a plain array of the right kind."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMERIC_KINDS = "biufc"
_NARROW_FLOATS = ("bfloat16", "float8")
_MOST_ROWS, _MOST_BATCH_AXES = 2**31 - 1, 6  # with a window's and a value's, NumPy 1's 32 axes

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 3, 60, 60
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 8


def brief(value: Any) -> str:
    """For a message: a `repr` that is short however large the value is."""
    return _cut(_brief.repr(value))


def _cut(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def to_count(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """An integer argument, checked against its range."""
    try:
        count = value if type(value) is int else operator.index(value)  # a compiler would fix it
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    if most is not None and count > most:
        raise ValueError(f"{name} must be at most {most:,}, got {count:,}")
    return count


def to_seed(seed: Any) -> np.random.SeedSequence:
    """None takes fresh entropy from the system."""
    return np.random.SeedSequence(None if seed is None else to_count("seed", seed))


def to_real(name: str, value: Any, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    if value < 0 or not value <= min(most, sys.float_info.max):
        allowed = f"from 0 to {most:g}" if most < math.inf else "finite and not negative"
        raise ValueError(f"{name} must be {allowed}, got {reprlib.repr(value)}")
    return float(value)


def to_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {reprlib.repr(value)}")
    return bool(value)


def to_shape(name: str, value: Any) -> tuple[int, ...]:
    """A shape, given as a length or as a sequence of lengths."""
    lengths = value if np.iterable(value) and not isinstance(value, str) else (value,)
    return tuple(to_count(f"each length of {name}", n, most=2**62) for n in lengths)


def to_batch_shape(name: str, value: Any) -> tuple[int, ...]:
    """A batch size, as a 1-tuple, or a shape whose last length is the size of each batch."""
    if not isinstance(value, tuple | list):
        return (to_count(name, value, 0, _MOST_ROWS),)
    if not 1 <= len(value) <= _MOST_BATCH_AXES:
        raise ValueError(f"{name} must have 1 to {_MOST_BATCH_AXES} lengths, got {brief(value)}")
    shape = tuple(to_count(f"each length of {name}", length) for length in value)
    if math.prod([length or 1 for length in shape]) > _MOST_ROWS:
        raise ValueError(f"{name} must be at most {_MOST_ROWS:,} rows in all, got {brief(shape)}")
    return shape


def to_dtype(name: str, value: Any) -> np.dtype[Any]:
    """A numeric dtype whose bytes mean the same on every platform, in native order."""
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in _NUMERIC_KINDS or dtype.char in "gG":
        raise TypeError(
            f"{name} must be a NumPy dtype: bool, integer, float or complex, not long double; "
            f"got {brief(value)}"
        )
    native: np.dtype[Any] = np.dtype(dtype.name)
    return native


def to_numbers(name: str, value: Any) -> NDArray[Any]:
    """`value` as a numeric array. NumPy alone would read None as NaN and parse text."""
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{name} has masked values, which cannot be stored")
    if isinstance(value, Mapping):
        raise ValueError(f"{name} must be numbers, got a mapping of {brief(list(dict(value)))}")
    try:
        array = _as_array(value)
        if array.dtype == object:
            array = np.asarray(array.tolist())
        if array.dtype == object and all(isinstance(item, numbers.Number) for item in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        came = f"{reprlib.repr(value)}: {_cut(str(error))}"
        raise ValueError(f"{name} must be an array of numbers, got {came}") from error
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise ValueError(f"{name} must be numbers, got {reprlib.repr(value)}")
    return array


def _as_array(value: Any) -> NDArray[Any]:
    with contextlib.suppress(TypeError, RuntimeError):
        if (array := np.asarray(value)).dtype.kind not in "VO":
            return array
    return np.asarray(on_host(value))


def on_host(value: Any) -> Any:
    """With arrays in place of any nested tensors, and float32 for the floats that NumPy lacks."""
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in dict(value).items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list)(map(on_host, value))  # a named tuple keeps its names
    is_narrow = str(getattr(value, "dtype", "")).removeprefix("torch.").startswith(_NARROW_FLOATS)
    if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
        return (value.float() if is_narrow else value).numpy(force=True)
    return np.asarray(value).astype(np.float32) if is_narrow else value


def to_reals(name: str, value: Any) -> NDArray[Any]:
    array = to_numbers(name, value)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must be real numbers, got {array.dtype}")
    return array


def to_finite(name: str, value: Any) -> NDArray[np.float64]:
    """A fresh contiguous float64 array, with no NaN or infinity."""
    with np.errstate(over="ignore"):
        array = to_reals(name, value).astype(np.float64, order="C")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)].flat[0]}")
    return array


def to_stored(name: str, value: Any, shape: tuple[int, ...], store: np.dtype[Any]) -> NDArray[Any]:
    """A fresh contiguous array of exactly `shape`, refusing what `store` cannot hold."""
    if store.hasobject:
        return to_texts(name, value, shape)
    array = to_numbers(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    if np.can_cast(array.dtype, store):
        return array.astype(store, order="C")
    if store.kind in "iu" and array.dtype == np.float64 and (abs(array) >= 2**53).any():
        return _to_large_integers(name, value, store)

    discards_imaginary = array.dtype.kind == "c" and store.kind != "c"
    source = array.real if discards_imaginary else array
    with np.errstate(all="ignore"):
        stored = source.astype(store, order="C")
        if store.kind in "fc":
            lost = np.isfinite(source) & ~np.isfinite(stored)
        else:
            lost = _changed(source, stored)
    if discards_imaginary:
        lost = lost | (array.imag != 0)
    if lost.any():
        raise ValueError(f"{name} holds {array[lost].flat[0]}, which {store} cannot hold")
    return stored


def to_objects(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.object_]:
    """For texts: a fresh array of exactly `shape`, or with no axes if one value serves them all."""
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError(f"{name} has masked values, which cannot be stored")
    try:
        array = np.array(value, object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be str, got {brief(value)}") from error
    if array.shape not in (shape, ()):
        raise ValueError(f"{name} has shape {array.shape}, expected {shape} or one str")
    return array


def to_texts(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[np.object_]:
    """A fresh array of exactly `shape`, of `str` alone."""
    array = to_objects(name, value, shape)
    for text in array.flat:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be str, got {type(text).__name__} {brief(text)}")
    return np.broadcast_to(array, shape).copy()


def _to_large_integers(name: str, value: Any, store: np.dtype[Any]) -> NDArray[Any]:
    """From the original numbers: NumPy rounds a list that no one integer dtype holds."""
    exact, limits = np.asarray(on_host(value), object), np.iinfo(store)
    items = [np.asarray(item).item() for item in exact.flat]
    for number in items:
        if not limits.min <= number <= limits.max or number != int(number):
            raise ValueError(f"{name} holds {number}, which {store} cannot hold")
    return np.array([int(number) for number in items], store).reshape(exact.shape)


def _changed(source: NDArray[Any], stored: NDArray[Any]) -> Any:
    changed = stored != source
    if source.dtype.kind == "f" and stored.dtype.kind in "iu":
        # A saturating cast gives 2**63 - 1 for 2.0**63, and the two compare equal as floats.
        changed = changed | (source >= np.float64(np.iinfo(stored.dtype).max + 1))
    return changed


def to_broadcast(
    name: str, value: Any, shape: tuple[int, ...], store: np.dtype[Any]
) -> NDArray[Any]:
    """`value` as NumPy assignment would spread it over `shape`, as `store` or as float64."""
    array = to_numbers(name, value)
    if store.kind != "f":
        array = to_stored(name, value, array.shape, store)
    spread = np.empty(shape, np.float64 if store.kind == "f" else store)
    try:
        spread[...] = array
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}") from None
    return spread


def to_indexes(name: str, value: Any) -> NDArray[np.int64]:
    """A fresh int64 array of any shape, from integers alone."""
    if type(value) is np.ndarray and value.dtype == np.int64:
        return value.copy()
    array = to_numbers(name, value)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, got {array.dtype} {reprlib.repr(value)}")
    return to_stored(name, array, array.shape, np.dtype(np.int64))


def to_id_list(ids: Any) -> NDArray[np.int64]:
    if (listed := to_indexes("ids", ids)).ndim != 1:
        raise ValueError(f"ids has shape {listed.shape}, expected (count,)")
    return listed


def to_rewards(name: str, value: Any, count: int) -> NDArray[np.float32]:
    rewards = to_stored(name, value, (count,), np.dtype(np.float32))
    if not (finite := np.isfinite(rewards)).all():
        raise ValueError(f"{name} must be finite, got {rewards[~finite][0]}")
    return rewards


def to_walks(ids: Any, offsets: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The two as fresh int64 arrays of one shape."""
    starts, moves = to_indexes("ids", ids), to_indexes("offsets", offsets)
    try:
        shape = np.broadcast(starts, moves).shape
    except ValueError:
        raise ValueError(
            f"ids of shape {starts.shape} and offsets of shape {moves.shape} cannot be broadcast "
            "together"
        ) from None
    both = np.empty((2, *shape), np.int64)
    both[0], both[1] = starts, moves
    return both[0, ...], both[1, ...]
