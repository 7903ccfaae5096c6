"""Messages as MessagePack. What it has no type for is a list that begins with a tag."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._util import named_tuples
from .._util.coerce import brief, on_host
from .._util.optional import needs
from .._util.picking import StoredState
from ..batches import Chunks, Episodes, Locations, Sequences, Steps, Transitions, WithGoals
from ..compose.joined import Anchors

VERSION = 1
MOST_REQUEST_BYTES, MOST_REPLY_BYTES = 1 << 28, 1 << 30

_BATCHES = [Transitions, Steps, Sequences, Chunks, Locations, Episodes, WithGoals, Anchors]
_ARRAY, _OBJECTS, _TUPLE, _NAMED, _BATCH, _FRAMES, _INTEGER = range(7)
_DTYPES = {d.name: d.newbyteorder("<") for d in map(np.dtype, "?bBhHiIqQefdFD")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_AS_FLAGS = b"\0" + b"\1" * 255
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
        return msgpack.unpackb(packed, strict_map_key=False, **_HOOKS, **_TEXT)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the message is malformed: {error!r:.200}") from None


def _as_list(value: Any) -> Any:
    tags = _library()[1]
    if type(value) is np.ndarray and (name := _NAMES.get(value.dtype)):
        return [tags[_ARRAY], name, value.tobytes(), *value.shape]
    if type(value) is np.ndarray and value.dtype.kind in "OU":
        return [tags[_OBJECTS], *_distinct(value.ravel().tolist()), *value.shape]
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
        array = np.asarray(on_host(value))
        if array.dtype.kind in "OU" or array.dtype.name in _DTYPES:
            return _as_list(array.astype(_DTYPES.get(array.dtype.name, object)))
    raise TypeError(f"{brief(value)} cannot be sent to a remote buffer")


def _distinct(values: list[Any]) -> tuple[list[Any], Any]:
    numbers: dict[Any, int] = {}
    places = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.uint32)
    return list(numbers), places


def _array(name: str, values: bytes, *shape: int) -> Any:
    own = bytearray(values.translate(_AS_FLAGS) if name == "bool" else values)
    array = np.frombuffer(own, _DTYPES[name])
    return array if shape == array.shape else array.reshape(shape)


def _objects(distinct: list[Any], places: Any, *shape: int) -> Any:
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


def _build(parts: list[Any]) -> Any:
    return parts[0].build(*parts[1:]) if parts and type(parts[0]) is _Builder else parts


_HOOKS = {"ext_hook": dict(enumerate(_BUILDERS)).get, "list_hook": _build}
