"""Shrinks masses and priorities without loss, since training changes them all between saves."""

from __future__ import annotations

from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from ...blocks import Block

MEMBERS = "mass", "priority"
_MOST_BYTES = 1 << 27  # twice the largest piece that is cut
# The last bits of a power differ between machines, so they are kept. No mass has bits so few.
_ENDINGS, _NEAR = 32, 4


def _power_bits(block: Block, alpha: float) -> NDArray[np.int64]:
    with np.errstate(all="ignore"):
        bits: NDArray[np.int64] = np.power(block["priority"], alpha).view(np.int64)
    return bits


def abridged(block: Block, alpha: float | None) -> Block:
    """A mass that follows from its priority gives way to 1 plus its last five bits."""
    if alpha is None:
        return block
    bits = block["mass"].view(np.int64)
    follows = (bits > _ENDINGS) & (abs(bits - _power_bits(block, alpha)) <= _NEAR)
    return block | {"mass": np.where(follows, (bits & _ENDINGS - 1) + 1, bits).view(np.float64)}


def restored(block: Block, alpha: float | None) -> Block:
    if alpha is None:
        return block
    bits, lowest = block["mass"].view(np.int64), _power_bits(block, alpha) - _ENDINGS // 2
    nearest = lowest + (bits - 1 - lowest & _ENDINGS - 1)
    is_abridged = (bits > 0) & (bits <= _ENDINGS)
    return block | {"mass": np.where(is_abridged, nearest, bits).view(np.float64)}


def packed(values: memoryview) -> bytes:
    """The first byte of each, then the second, and so on. Most of those planes are all alike."""
    planes = np.frombuffer(values, np.uint8).reshape(-1, 8).T
    stream = zstandard.ZstdCompressor(1).compressobj(planes.size)
    parts = (
        stream.compress(plane.tobytes()) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for plane in planes
    )
    return b"".join([*parts, stream.flush()])


def unpacked(stored: Any) -> memoryview:
    try:
        if not 0 < zstandard.frame_content_size(stored) <= _MOST_BYTES:
            raise ValueError("a piece has an impossible size")
        planes = np.frombuffer(zstandard.decompress(stored), np.uint8).reshape(8, -1)
    except zstandard.ZstdError as error:
        raise ValueError(f"a piece does not decompress: {error}") from None
    return np.stack(list(planes), axis=1).ravel().data
