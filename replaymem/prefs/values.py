"""Packs arrays, scalars, strings and plain containers of them into bytes, with no pickle.

A packed value is a 4-byte length, that much JSON which describes its structure, and one zstd
frame that holds its arrays end to end, each on a 16-byte boundary.
"""

from __future__ import annotations

import json
import math
import pickle
import re
import struct
import threading
from typing import Any

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray

from .._core.arrays import empty

MAX_BYTES = 4 << 30
_MAX_NESTING = 64
_ALIGNMENT = 16
_PICKLED = b"\0\0\0\0"  # no structure is empty, so this length marks a compressed pickle
_SEAL = struct.pack("<2I", 0x184D2A50, 8)  # begins a frame of 8 bytes that zstd passes over
_SEAL_BYTES = 16
_RELABELLED = "relabelled"
_PAIR = ascii(("array", "<i8", (2,))).encode()
# NumPy raises SyntaxError for some names of dtypes.
_OF_DAMAGE = LookupError, RecursionError, SyntaxError, TypeError, ValueError, zstandard.ZstdError
_JSON_SCALARS = (type(None), bool, int, float, str)
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class NotPlainError(TypeError):
    """A value that only a pickle could hold."""


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


def _is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufcSUmM"


def is_relabelled(rewards: Any) -> bool:
    """A relabelled buffer marks the dtype of its clips' rewards, so their slices are marked too."""
    return isinstance(rewards, np.ndarray) and _RELABELLED in (rewards.dtype.metadata or ())


def _are_frames(values: Any) -> bool:
    """Whether a list holds arrays of one shape and dtype, which pack as one array."""
    if not values or not _is_plain_array(values[0]) or values[0].ndim == 0:
        return False
    shape, dtype = values[0].shape, values[0].dtype
    return all(type(v) is np.ndarray and v.shape == shape and v.dtype == dtype for v in values)


def _describe_scalar(value: Any) -> Any:
    """JSON would drop the sign and payload of a NaN, and join two surrogates into one letter."""
    if type(value) is float and math.isnan(value):
        return ["float", struct.pack("<d", value).hex()]
    if type(value) is str and _SURROGATE_PAIR.search(value):
        return ["str", value.encode(errors="surrogatepass").hex()]
    return value


def _describe(value: Any, pieces: list[NDArray[np.uint8]], depth: int) -> Any:
    kind = type(value)
    if kind in _JSON_SCALARS:
        return _describe_scalar(value)
    if depth == _MAX_NESTING:
        raise NotPlainError(f"a value nested more than {_MAX_NESTING} deep")
    if kind is dict:
        return ["dict", [_describe(part, pieces, depth + 1) for p in value.items() for part in p]]
    if kind is complex:
        return ["complex", _describe_scalar(value.real), _describe_scalar(value.imag)]
    if kind is list and _are_frames(value):
        tag, arrays, shape = "frames", value, (len(value), *value[0].shape)
    elif kind in _COLLECTIONS.values():
        return [kind.__name__, [_describe(part, pieces, depth + 1) for part in value]]
    elif kind is bytes:
        tag, arrays, shape = "bytes", [np.frombuffer(value, np.uint8)], (len(value),)
    elif _is_plain_array(value):
        tag, arrays, shape = "array", [value], value.shape
    elif isinstance(value, np.generic) and _is_plain_array(np.asarray(value)):
        tag, arrays, shape = "scalar", [np.asarray(value)], ()
    else:
        dtype = f" of dtype {value.dtype}" if kind is np.ndarray else ""
        raise NotPlainError(f"a {kind.__module__}.{kind.__qualname__}{dtype}")
    pieces += map(_bytes_of, arrays)
    pieces.append(np.zeros(-arrays[0].nbytes * len(arrays) % _ALIGNMENT, np.uint8))
    return [tag, arrays[0].dtype.str, shape] + [_RELABELLED] * is_relabelled(value)


def pack(value: Any) -> bytes:
    """Raises `NotPlainError`, which names the type, for anything but plain data."""
    pieces: list[NDArray[np.uint8]] = []
    structure = json.dumps(_describe(value, pieces, 0), separators=(",", ":")).encode()
    size = sum(map(len, pieces))
    if size > MAX_BYTES:
        raise ValueError(f"a value of {size:,} bytes passes the limit of {MAX_BYTES:,}")
    header = len(structure).to_bytes(4, "little") + structure
    if size == 0:
        return header
    joined = np.concatenate(pieces, out=empty([size], np.uint8))
    return header + _codecs.compressor.compress(joined.data)


def seal(blob: bytes) -> bytes:
    """With a checksum after it, where `unpack` of any release ignores it."""
    return blob + _SEAL + xxhash.xxh3_64_digest(blob)


def is_sealed(blob: bytes) -> bool:
    return blob[-_SEAL_BYTES:].startswith(_SEAL)


def unseal(sealed: bytes) -> bytes:
    blob = sealed[:-_SEAL_BYTES]
    if not sealed.endswith(xxhash.xxh3_64_digest(blob)):
        raise ValueError("the checksum does not match")
    return blob


def pack_anything(value: Any) -> bytes:
    """`pack`, falling back on a pickle. The result must stay in this program's memory."""
    try:
        return pack(value)
    except NotPlainError:
        return _PICKLED + _codecs.compressor.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def is_pickled(blob: bytes) -> bool:
    return blob.startswith(_PICKLED)


def unpack_anything(blob: bytes, stacked: bool = False) -> Any:
    if is_pickled(blob):
        return pickle.loads(_codecs.decompressor.decompress(blob[len(_PICKLED) :]))
    return unpack(blob, stacked)


def unpack(blob: bytes, stacked: bool = False) -> Any:
    """A fresh, writable copy of a packed value. Damage raises `ValueError`.

    With `stacked`, a list of equal-shaped arrays comes back as one array.
    """
    start = 4 + int.from_bytes(blob[:4], "little")
    try:
        structure = json.loads(blob[4:start])
        frame = memoryview(blob)[start:]
        size = zstandard.frame_content_size(frame) if frame else 0
        if not 0 <= size <= MAX_BYTES:
            raise ValueError(f"it expands past the limit of {MAX_BYTES:,} bytes")
        data = empty([size], np.uint8)
        if size and _codecs.decompressor.stream_reader(frame, len(frame)).readinto(data) != size:
            raise ValueError("it is cut short")
        return _build(structure, [data], stacked)
    except _OF_DAMAGE as error:
        raise ValueError(f"a stored value is damaged: {error}") from error


def _build(structure: Any, remaining: list[NDArray[np.uint8]], stacked: bool) -> Any:
    if type(structure) is not list:
        return structure
    tag = structure[0]
    if tag == "complex":
        return complex(*(_build(part, remaining, stacked) for part in structure[1:]))
    if tag == "float":
        return np.frombuffer(bytes.fromhex(structure[1]), "<f8").item()
    if tag == "str":
        return bytes.fromhex(structure[1]).decode(errors="surrogatepass")
    if tag == "dict" or tag in _COLLECTIONS:
        parts = [_build(part, remaining, stacked) for part in structure[1]]
        if tag == "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
        return _COLLECTIONS[tag](parts)
    dtype, shape = np.dtype(str(structure[1])), [int(length) for length in structure[2]]
    if _RELABELLED in structure[3:]:
        dtype = np.dtype(dtype, metadata={_RELABELLED: True})
    size = dtype.itemsize * math.prod(shape)
    array = remaining[0][:size].view(dtype).reshape(shape)
    remaining[0] = remaining[0][size + -size % _ALIGNMENT :]
    if tag == "frames" and not stacked:
        return list(array)
    return array.tobytes() if tag == "bytes" else array[()] if tag == "scalar" else array


def content_key(value: Any) -> int:
    """An integer from a value's content, shapes and dtypes, the same in every process.

    A list of equal-shaped arrays or of numbers has the key of the array that stacks them, and
    the order of a dict's keys does not matter. Saved databases hold these: never change them.
    """
    digest = xxhash.xxh3_64()
    _feed(digest, value, 0)
    return digest.intdigest() >> 1


def pair_key(one: int, other: int) -> int:
    """`content_key` of two keys in sorted order, without its search for what they are."""
    return xxhash.xxh3_64_intdigest(_PAIR + struct.pack("<2q", *sorted([one, other]))) >> 1


def _as_stack(value: Any, depth: int) -> tuple[Any, tuple[int, ...], list[Any]] | None:
    """The dtype, shape and pieces of the array that a value spells, if it spells one."""
    if isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        array = np.asarray(value)
        if not _is_plain_array(array) or hasattr(value, "mask"):
            return None
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return array.dtype, array.shape, [array]
    if not (isinstance(value, list | tuple) and value and depth < _MAX_NESTING):
        return None
    if _are_frames(value) and value[0].dtype == value[0].dtype.newbyteorder("<"):
        return value[0].dtype, (len(value), *value[0].shape), list(value)
    first = _as_stack(value[0], depth + 1)
    if first is None:
        return None
    dtype, shape, pieces = first
    for part in value[1:]:
        stack = _as_stack(part, depth + 1)
        if stack is None or stack[:2] != (dtype, shape):
            return None
        pieces += stack[2]
    return dtype, (len(value), *shape), pieces


def _feed(digest: Any, value: Any, depth: int) -> None:
    def note(*words: Any) -> None:
        digest.update(ascii(words).encode())

    if depth == _MAX_NESTING:
        raise ValueError(f"a segment can be nested {_MAX_NESTING} deep at most")
    if (stack := _as_stack(value, depth)) is not None:
        note("array", stack[0].str, stack[1])
        for piece in stack[2]:
            digest.update(_bytes_of(piece).data)
    elif value is None or type(value) in (str, bytes, int):
        note("literal", value)
    elif isinstance(value, dict | set | frozenset):
        entries = []
        for entry in value.items() if isinstance(value, dict) else value:
            entries.append(xxhash.xxh3_128())
            _feed(entries[-1], entry, depth + 1)
        note("dict" if isinstance(value, dict) else "set", sorted(e.intdigest() for e in entries))
    elif isinstance(value, list | tuple) or (type(value) is np.ndarray and value.dtype == object):
        parts = value.reshape(-1) if isinstance(value, np.ndarray) and not value.ndim else value
        note("sequence", len(parts))
        for part in parts:
            _feed(digest, part, depth + 1)
    elif hasattr(value, "frames") and hasattr(value, "rewards"):
        note("segment")
        names = {"frames", "rewards", *getattr(value, "__dict__", ())}
        names.update(
            name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())
        )
        names -= {"hash", "__dict__", "__weakref__"}  # an old Segment's hash differs by process
        _feed(digest, {name: getattr(value, name, None) for name in names}, depth + 1)
    elif hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        _feed(digest, np.asarray(value), depth + 1)
    else:
        note("pickle", xxhash.xxh3_128_intdigest(pickle.dumps(value, protocol=4)))
