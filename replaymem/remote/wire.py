"""Messages as MessagePack. What it has no type for is a list that begins with a tag."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._util import named_tuples
from .._util.coerce import brief, on_host, to_dtype
from .._util.optional import needs
from .._util.picking import StoredState
from ..batches import Chunks, Episodes, Locations, Sequences, Steps, Transitions, WithGoals
from ..compose.joined import Anchors

VERSION = 1
MOST_REQUEST_BYTES, MOST_REPLY_BYTES = 1 << 28, 1 << 30

_BATCHES = [Transitions, Steps, Sequences, Chunks, Locations, Episodes, WithGoals, Anchors]
_ARRAY, _OBJECTS, _TUPLE, _NAMED, _BATCH, _FRAMES, _INTEGER = range(7)
_TEXT = {"unicode_errors": "surrogatepass"}


@functools.cache
def _library() -> tuple[Any, list[Any]]:
    with needs("A remote buffer", "pyzmq", "msgpack"):
        import msgpack
    return msgpack, [msgpack.ExtType(code, b"") for code in range(len(_BUILDERS))]


def encode(message: Any) -> bytes:
    packed: bytes = _library()[0].packb(message, default=_as_list, strict_types=True, **_TEXT)
    return packed


def decode(packed: Any) -> Any:
    """Arrays have memory of their own. Nothing is built but data."""
    msgpack, _ = _library()
    try:
        hooks = {"ext_hook": _builder_for, "list_hook": _build}
        return msgpack.unpackb(packed, strict_map_key=False, **hooks, **_TEXT)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the message is malformed: {error!r:.200}") from None


def _as_list(value: Any) -> Any:
    tags = _library()[1]
    if isinstance(value, np.ndarray) and not np.ma.is_masked(value):
        if value.dtype.kind in "OU":
            return [tags[_OBJECTS], list(value.shape), *_distinct(value.ravel().tolist())]
        name = _name_of(value.dtype)
        plain = np.ascontiguousarray(value, _dtype_of(name)).reshape(-1)
        return [tags[_ARRAY], name, list(value.shape), plain.view(np.uint8).data]
    if type(value) in _BATCHES:
        return [tags[_BATCH], _BATCHES.index(type(value)), *value.as_dict().values()]
    if isinstance(value, tuple):
        named = [tags[_NAMED], named_tuples.note(type(value))] if hasattr(value, "_fields") else []
        return [*(named or [tags[_TUPLE]]), *value]
    if isinstance(value, StoredState):
        return [tags[_FRAMES], *value.frames]
    if type(value) is int:  # past 64 bits
        return [tags[_INTEGER], hex(value)]
    return _as_plain(value)


def _as_plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    for kind, plain in [(str, str), (int, int), (float, float), (Mapping, dict), (range, list)]:
        if isinstance(value, kind):
            return plain(value)
    if hasattr(value, "__array__") and not np.ma.is_masked(value):
        return _as_list(np.asarray(on_host(value)))
    raise TypeError(f"{brief(value)} cannot be sent to a remote buffer")


def _distinct(values: list[Any]) -> tuple[list[Any], Any]:
    numbers: dict[Any, int] = {}
    places = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.uint32)
    return list(numbers), places


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return to_dtype("an array's dtype", dtype).newbyteorder("<").str[1:]


@functools.lru_cache(maxsize=64)
def _dtype_of(name: str) -> np.dtype[Any]:
    if not (name[:1] in list("biufc") and name[1:].isdigit()):
        raise ValueError(f"{name!r} is no dtype")
    return to_dtype("an array's dtype", name).newbyteorder("<")


def _array(name: str, shape: list[int], values: bytes) -> Any:
    array = np.frombuffer(values, _dtype_of(name)).reshape(shape)
    return array.view(np.uint8) != 0 if name == "b1" else array.copy()


def _objects(shape: list[int], distinct: list[Any], places: Any) -> Any:
    return np.fromiter(distinct, object, len(distinct))[places].reshape(shape)


class _Builder:
    def __init__(self, build: Callable[..., Any]) -> None:
        self.build = build


_BUILDERS = [
    _Builder(_array),
    _Builder(_objects),
    _Builder(lambda *parts: parts),
    _Builder(lambda noted, *parts: named_tuples.find(noted)._make(parts)),
    _Builder(lambda number, *parts: _BATCHES[number](*parts)),
    _Builder(lambda *frames: StoredState(list(frames))),
    _Builder(lambda digits: int(digits, 16)),
]


def _builder_for(code: int, _: bytes) -> _Builder:
    return _BUILDERS[code]


def _build(parts: list[Any]) -> Any:
    return parts[0].build(*parts[1:]) if parts and type(parts[0]) is _Builder else parts
